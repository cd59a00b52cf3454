"""The settings of a federation. `config_file` reads them from TOML."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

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

Task = Literal["captioning", "vqa"]
Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
# The first of each task is its default.
DECODERS: dict[Task, tuple[str, ...]] = {"captioning": ("spatial",), "vqa": ("butd",)}
PRESETS: dict[str, dict[str, int]] = {"laptop": {}, "paper": {"width": 512, "heads": 8, "ffn": 2048}}


def _locate(path: Path, info: ValidationInfo) -> Path:
    folder = (info.context or {}).get("folder", Path.cwd())
    return (folder / Path(str(path).replace("\\", "/")).expanduser()).resolve()


# A path in a settings file is relative to that file.
Location = Annotated[Path, AfterValidator(_locate)]
Files = Annotated[
    tuple[Location, ...], BeforeValidator(lambda value: [value] if isinstance(value, str | Path) else value)
]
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
    columns: Columns = Columns()
    encoding: str = "utf-8"
    limit: int | None = Field(None, ge=1)
    train_limit: int | None = Field(None, ge=1)
    shard: str | None = None

    @field_validator("shard")
    @classmethod
    def _check_shard(cls, shard: str | None) -> str | None:
        if shard is None:
            return None
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", shard)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise ValueError(f"'{shard}' is not a part of a whole. Write it like \"2/4\"")
        return f"{int(match[1])}/{int(match[2])}"


class ClientSettings(DataSettings):
    name: str
    decoder: Annotated[str, AnyCase]
    share_decoder: bool = False

    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        task: Task = "vqa" if str(given.get("task")).strip().lower() == "vqa" else "captioning"
        return {"decoder": DECODERS[task][0], **given}

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not re.fullmatch(r"\w([\w .-]{0,62}\w)?", name):
            raise ValueError(f"'{name}' cannot name a folder. Use up to 64 letters, digits, '-' and '_'")
        return name

    @model_validator(mode="after")
    def _check_decoder(self) -> Self:
        if self.decoder not in DECODERS[self.task]:
            choices = suggest(self.decoder, DECODERS[self.task])
            raise ValueError(f"'{self.decoder}' is not a {self.task} decoder. {choices}")
        return self

    @property
    def member(self) -> "Member":
        return Member(name=self.name, task=self.task, decoder=self.decoder, share_decoder=self.share_decoder)


class Member(Settings):
    """All that the server is told about a client in advance."""

    name: str
    task: Task
    decoder: str
    share_decoder: bool = False


class FeatureSettings(Settings):
    backbone: str = "google/siglip-base-patch16-224"
    grid: int = Field(6, ge=6, le=32)
    concepts: Location | None = None
    detector: Annotated[Literal["auto", "zero-shot", "mil"], AnyCase] = "auto"

    @field_validator("backbone")
    @classmethod
    def _locate_folder(cls, backbone: str, info: ValidationInfo) -> str:
        folder = _locate(Path(backbone), info)
        is_path = backbone.startswith((".", "/", "~")) or (folder / "config.json").exists()
        return str(folder) if is_path else backbone


class ModelSettings(Settings):
    preset: Annotated[Literal["laptop", "paper"], AnyCase] = "laptop"
    width: int = Field(192, ge=8, le=4096)
    heads: int = Field(4, ge=1)
    ffn: int = Field(192, ge=8, le=16384)
    dropout: float = Field(0.1, ge=0, lt=1)
    aligning: bool = True
    integrating: bool = True
    mapping: bool = True

    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {**PRESETS.get(str(given.get("preset")).strip().lower(), {}), **given}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads ({self.heads})")
        return self

    @property
    def uses_concepts(self) -> bool:
        return self.aligning or self.integrating


class TrainingSettings(Settings):
    batch_size: int = Field(32, ge=1, le=4096)
    learning_rate: float = Field(2e-3, gt=0, le=1)
    steps: int | None = Field(None, ge=1)
    validate_every: int = Field(3, ge=1)


class Plan(Settings):
    """What all parties agree on."""

    topology: Annotated[Literal["hfl", "vfl", "ftl"], AnyCase]
    seed: int = Field(0, ge=0, lt=2**32)
    rounds: int = Field(30, ge=1, le=100_000)
    features: FeatureSettings = FeatureSettings()
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = TrainingSettings()


class Federation(Plan):
    clients: tuple[ClientSettings, ...] = Field(min_length=1)
