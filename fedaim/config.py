"""The settings of a federation. `config_file` reads them from TOML."""

import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import regex
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fedaim.errors import suggest
from fedaim.scan_orders import parse_order

Task = Literal["captioning", "vqa"]
Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
MAX_CLIENTS = 1_000
MIN_HIDDEN = 3  # the fewest sites that secure aggregation will sum
# The first of each task is its default.
DECODERS: dict[Task, tuple[str, ...]] = {"captioning": ("spatial", "nbt", "transformer"), "vqa": ("butd", "ban")}
PRESETS: dict[str, dict[str, int]] = {"laptop": {}, "paper": {"width": 512, "heads": 8, "ffn": 2048}}


def _locate(path: Path, info: ValidationInfo) -> Path:
    folder = (info.context or {}).get("folder", Path.cwd())
    return (folder / Path(str(path).replace("\\", "/")).expanduser()).resolve()


def _locate_model(name: str, info: ValidationInfo) -> str:
    folder = _locate(Path(name), info)
    return str(folder) if name.startswith((".", "/", "~")) or (folder / "config.json").exists() else name


def is_own_decoder(name: str) -> bool:
    """A user's class, written module:Class."""
    return ":" in name


# A path in a settings file is relative to that file.
Location = Annotated[Path, AfterValidator(_locate)]
Files = Annotated[
    tuple[Location, ...], BeforeValidator(lambda value: [value] if isinstance(value, str | Path) else value)
]
ModelName = Annotated[str, AfterValidator(_locate_model)]  # a hub name, or a folder
DecoderName = Annotated[str, AfterValidator(lambda name: (name if is_own_decoder(name) else name.lower()).strip())]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class Settings(BaseModel):
    """Keys in any letter case; an unknown key is an error that suggests the nearest known one."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known: dict[str, Any] = {}
        for written, value in given.items():
            key = written.lower().replace("-", "_")
            if key not in cls.model_fields and key in Plan.model_fields:
                raise ValueError(f"'{written}' belongs at the top of the file, above the first [table]")
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{written}'. {suggest(key, cls.model_fields)}")
            if key in known:
                raise ValueError(f"'{key}' is set twice. Remove one")
            known[key] = value
        return cls._with_defaults(known)

    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Fill in the defaults that depend on other keys."""
        return given


class Columns(Settings):
    """Headers to read, for tables that do not use the usual ones."""

    image: str | None = None
    caption: str | None = None
    question: str | None = None
    answer: str | None = None
    split: str | None = None


class DataSettings(Settings):
    """Where one site's photographs and text are. These never leave the site."""

    task: Annotated[Task, AnyCase]
    images: Location
    annotations: Files = ()
    train: Files = ()
    val: Files = ()
    test: Files = ()
    boxes: Files = ()
    columns: Columns = Columns()
    encoding: str = "utf-8"
    follow_links: bool = False
    limit: int | None = Field(default=None, ge=1)
    train_limit: int | None = Field(default=None, ge=1)
    shard: str | None = None

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(f"'{encoding}' is not a text encoding. Try cp1252 or utf-16") from None
        return encoding

    @field_validator("shard")
    @classmethod
    def _check_shard(cls, shard: str | None) -> str | None:
        if shard is None:
            return None
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", shard)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise ValueError(f"'{shard}' is not a part of a whole. Write it like \"2/4\"")
        return f"{int(match[1])}/{int(match[2])}"


class Member(Settings):
    """A client as the others know it."""

    name: str
    task: Annotated[Task, AnyCase]
    decoder: DecoderName
    language_model: ModelName | None = None
    share_decoder: bool = False

    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        task: Task = "vqa" if str(given.get("task")).strip().lower() == "vqa" else "captioning"
        return {"decoder": DECODERS[task][0], **given}

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        name = unicodedata.normalize("NFC", name)
        if not regex.fullmatch(r"\w([\w .-]{0,62}\w)?", name):
            raise ValueError(f"'{name}' cannot name a folder. Use up to 64 letters, digits, '-' and '_'")
        return name

    @model_validator(mode="after")
    def _check_decoder(self) -> Self:
        if self.language_model and self.decoder != "transformer":
            raise ValueError('language_model starts the "transformer" decoder. Set decoder = "transformer"')
        if self.share_decoder and (self.language_model or is_own_decoder(self.decoder)):
            raise ValueError("only a built-in decoder trained from scratch can be shared. Remove share_decoder")
        if is_own_decoder(self.decoder):
            if not all(part.isidentifier() for part in self.decoder.replace(":", ".", 1).split(".")):
                raise ValueError(f"'{self.decoder}' does not name a class. Write it like \"my_package.module:Class\"")
        elif self.decoder not in DECODERS[self.task]:
            choices = suggest(self.decoder, DECODERS[self.task])
            raise ValueError(f"'{self.decoder}' is not a {self.task} decoder. {choices}")
        return self


class ClientSettings(Member, DataSettings):
    pass


class FeatureSettings(Settings):
    backbone: ModelName = "google/siglip-base-patch16-224"
    weights: Location | None = None
    grid: int = Field(default=6, ge=6, le=32)
    side: int = Field(default=800, ge=64, le=2048)
    concepts: Location | None = None
    detector: Annotated[Literal["auto", "zero-shot", "mil"], AnyCase] = "auto"


class ModelSettings(Settings):
    preset: Annotated[Literal["laptop", "paper"], AnyCase] = "laptop"
    width: int = Field(default=192, ge=8, le=4096)
    heads: int = Field(default=4, ge=1)
    ffn: int = Field(default=192, ge=8, le=16384)
    dropout: float = Field(default=0.1, ge=0, lt=1)
    aligning: bool = True
    integrating: bool = True
    mapping: bool = True
    adapter: bool = True
    predictor: bool = True
    encoder: Annotated[Literal["none", "mamba-nd"], AnyCase] = "none"
    encoder_depth: int = Field(default=4, ge=1, le=64)
    encoder_order: str = "W+W-H+H-"

    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {**PRESETS.get(str(given.get("preset")).strip().lower(), {}), **given}

    @field_validator("encoder_order")
    @classmethod
    def _check_order(cls, order: str) -> str:
        parse_order(order, dimensions=2)
        return order

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads ({self.heads})")
        return self

    @property
    def uses_concepts(self) -> bool:
        return self.aligning or self.integrating


class TrainingSettings(Settings):
    batch_size: int = Field(default=16, ge=1, le=4096)
    learning_rate: float = Field(default=2e-3, gt=0, le=1)
    steps: int | None = Field(default=None, ge=1)
    validate_every: int = Field(default=4, ge=1)
    beam_size: int = Field(default=3, ge=1, le=32)
    self_critical_rounds: int = Field(default=0, ge=0, le=100_000)


class StrategySettings(Settings):
    name: Annotated[Literal["fedavg", "fedprox", "fedavgm", "fedadam", "median", "trimmed-mean"], AnyCase] = "fedavg"
    learning_rate: float = Field(default=1.0, gt=0)
    momentum: float = Field(default=0.5, ge=0, lt=1)
    proximal: float = Field(default=0.01, ge=0)
    trim: float = Field(default=0.25, ge=0, lt=0.5)
    weighting: Annotated[Literal["task", "size"], AnyCase] = "task"
    precision: Annotated[Literal["float32", "float16", "int8"], AnyCase] = "float32"

    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        # Adam's step has the size of its rate, whatever the size of the updates.
        is_adam = str(given.get("name")).strip().lower() == "fedadam"
        return {"learning_rate": 0.01, **given} if is_adam else given


class PrivacySettings(Settings):
    secure_aggregation: bool = False
    clip: float | None = Field(default=None, gt=0)
    noise: float = Field(default=0, ge=0)
    delta: float = Field(default=1e-5, gt=0, lt=1)

    @model_validator(mode="after")
    def _check_noise(self) -> Self:
        if self.noise and self.clip is None:
            raise ValueError("noise is a multiple of the clipping norm. Set clip too")
        return self


class FaultSettings(Settings):
    timeout: float = Field(default=3600, gt=0)
    quorum: float = Field(default=0.6, gt=0, le=1)
    wait: float = Field(default=900, ge=0)


class Plan(Settings):
    """What all parties agree on."""

    topology: Annotated[Literal["hfl", "vfl", "ftl"], AnyCase]
    seed: int = Field(default=0, ge=0, lt=2**32)
    rounds: int = Field(default=20, ge=1, le=100_000)
    meteor: bool = True
    features: FeatureSettings = FeatureSettings()
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = TrainingSettings()
    strategy: Annotated[
        StrategySettings, BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value)
    ] = StrategySettings()
    privacy: PrivacySettings = PrivacySettings()
    faults: FaultSettings = FaultSettings()


class Agreement(Plan):
    """The plan and who takes part: all that the server knows in advance."""

    clients: tuple[Member, ...] = Field(min_length=1, max_length=MAX_CLIENTS)

    @model_validator(mode="after")
    def _check_clients(self) -> Self:
        names = Counter(client.name.casefold() for client in self.clients)
        if twice := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"two clients are named '{twice[0]}'. Rename one")
        tasks = {client.task for client in self.clients}
        if self.topology == "hfl" and len(tasks) > 1:
            raise ValueError(
                'topology "hfl" is for one task, and these clients have two. '
                'Use "vfl" if they hold the same images, "ftl" if not'
            )
        if self.topology != "hfl" and len(tasks) == 1:
            raise ValueError(
                f'topology "{self.topology}" is for more than one task, and every client does {tasks.pop()}. Use "hfl"'
            )
        return self

    @model_validator(mode="after")
    def _check_secure_aggregation(self) -> Self:
        if not self.privacy.secure_aggregation:
            return self
        sums = Counter(f"do {client.task}" for client in self.clients)
        sums += Counter(f"share a {client.decoder} decoder" for client in self.clients if client.share_decoder)
        for what, count in sums.items():
            if count < MIN_HIDDEN:
                raise ValueError(
                    f"privacy.secure_aggregation hides a site in a sum of {MIN_HIDDEN} or more, and only "
                    f"{count} {what}: with two, each can subtract its own update. Add sites, or turn it off"
                )
        if self.strategy.name in ("median", "trimmed-mean") or self.strategy.precision != "float32":
            raise ValueError(
                "privacy.secure_aggregation gives the server only a sum in its own encoding, so it cannot go "
                "with a robust strategy or a lower precision. Turn one of them off"
            )
        return self

    def agreement(self) -> "Agreement":
        """Without anything that a subclass knows about the clients' data."""
        members = [{key: getattr(client, key) for key in Member.model_fields} for client in self.clients]
        return Agreement.model_validate({key: getattr(self, key) for key in Plan.model_fields} | {"clients": members})


class Federation(Agreement):
    clients: tuple[ClientSettings, ...] = Field(min_length=1, max_length=MAX_CLIENTS)
