"""The settings of a whole federation. `file` reads them from TOML."""

import re
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from fedaim.errors import suggest
from fedaim.settings.base import AnyCase, Earlier, Settings
from fedaim.settings.catalog import OwnPart
from fedaim.settings.member import ClientSettings, Member
from fedaim.settings.model import FeatureSettings, ModelSettings, TrainingSettings

MAX_CLIENTS = 1_000
MANY_SITES = 6  # more than so many are summed up, and not listed
MIN_HIDDEN = 3  # the fewest sites that secure aggregation will sum
AVERAGED_WEIGHTS, SUMMED_GRADIENTS = "averaged-weights", "summed-gradients"  # the built-in algorithms
STRATEGIES = ("fedavg", "fedprox", "fedavgm", "fedadam", "median", "trimmed-mean")
# Those of Flower's own that use the sites' weights only through their mean.
_FLOWERS_OF_THE_MEAN = r"flwr\.serverapp\.strategy(\.\w+)?:Fed(Avg|AvgM|Adam|Adagrad|Yogi|Prox)"


class StrategySettings(Settings):
    name: str = "fedavg"  # or a Flower strategy, written module:Class
    arguments: Annotated[dict[str, JsonValue] | None, Earlier(None)] = None  # of that class
    only_mean: Annotated[bool, Earlier(False)] = False  # that class can do with the sites' mean
    fraction: Annotated[float, Earlier(1.0)] = Field(default=1.0, gt=0, le=1)
    learning_rate: float = Field(default=1.0, gt=0)
    momentum: float = Field(default=0.5, ge=0, lt=1)
    proximal: float = Field(default=0.01, ge=0)
    trim: float = Field(default=0.25, ge=0, lt=0.5)
    weighting: Annotated[Literal["task", "size"], AnyCase] = "task"
    precision: Annotated[Literal["float32", "float16", "int8"], AnyCase] = "float32"
    algorithm: Annotated[str, Earlier(AVERAGED_WEIGHTS)] = AVERAGED_WEIGHTS  # of every part but the concept map

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if ":" not in (name := name.strip()):
            if name.lower() not in STRATEGIES:
                flowers = 'One of Flower\'s is written like "flwr.serverapp.strategy:FedYogi"'
                raise ValueError(f"'{name}' is not a strategy. {suggest(name, STRATEGIES)} {flowers}")
            return name.lower()
        if not all(part.isidentifier() for part in name.replace(":", ".", 1).split(".")):
            raise ValueError(f"'{name}' does not name a class. Write it like \"my_package.module:Class\"")
        return name

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        if (self.arguments or self.only_mean) and not self.is_flowers:
            raise ValueError(f'arguments and only_mean are for a name like "module:Class", not for "{self.name}"')
        return self

    @field_validator("algorithm")
    @classmethod
    def _check_algorithm(cls, name: str) -> str:
        if name == SUMMED_GRADIENTS:
            raise ValueError(f'"{name}" teaches only the concept map, which always uses it. Remove the setting')
        return name

    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        # Adam's step has the size of its rate, whatever the size of the updates.
        is_adam = str(given.get("name")).strip().lower() == "fedadam"
        return {"learning_rate": 0.01, **given} if is_adam else given

    @property
    def is_flowers(self) -> bool:
        """A class of Flower's kind, which the server imports."""
        return ":" in self.name

    @property
    def needs_each_update(self) -> bool:
        """Of the weights that are averaged. A site must know this without importing the class."""
        return self.is_flowers and not (self.only_mean or re.fullmatch(_FLOWERS_OF_THE_MEAN, self.name))

    @property
    def can_be_masked(self) -> bool:
        return self.name not in ("median", "trimmed-mean") and self.precision == "float32"


class PrivacySettings(Settings):
    secure_aggregation: bool | None = None  # None: wherever it can be had
    epsilon: Annotated[float | None, Earlier(None)] = Field(
        default=None, ge=0.01, le=1_000
    )  # for each group, in one run
    clip: float | None = Field(default=None, gt=0)
    noise: float = Field(default=0, ge=0)
    delta: float = Field(default=1e-5, gt=0, lt=1)

    @model_validator(mode="after")
    def _check_noise(self) -> Self:
        if self.noise and self.clip is None:
            raise ValueError("noise is a multiple of the clipping norm. Set clip too")
        if self.epsilon and self.clip:
            raise ValueError("epsilon works out its own clipping and noise, for each group. Remove clip and noise")
        return self

    @property
    def adds_noise(self) -> bool:
        return bool(self.noise or self.epsilon)


class FaultSettings(Settings):
    timeout: float = Field(default=3600, gt=0)
    quorum: float = Field(default=0.6, gt=0, le=1)
    wait: float = Field(default=900, ge=0)


class PartitionSettings(Settings):
    """Many sites out of one data set."""

    sites: int = Field(ge=2, le=MAX_CLIENTS)
    by: str | None = None  # a column; None deals evenly
    alpha: float = Field(default=0.5, ge=1e-3, le=1e6)

    @model_validator(mode="before")
    @classmethod
    def _check_alpha(cls, given: Any) -> Any:
        keys = {key.lower() for key in given} if isinstance(given, dict) else set()
        if "alpha" in keys and "by" not in keys:
            raise ValueError('alpha says how unevenly a column is dealt. Name the column, such as by = "answer"')
        return given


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
                'topology "hfl" is for one task, and these clients have more. '
                'Use "vfl" if they hold the same images, "ftl" if not'
            )
        if self.topology != "hfl" and len(tasks) == 1:
            raise ValueError(
                f'topology "{self.topology}" is for more than one task, and every client does {tasks.pop()}. Use "hfl"'
            )
        return self

    @model_validator(mode="after")
    def _check_shared_adapters(self) -> Self:
        firsts: dict[tuple[str, str], Member] = {}
        for client in self.clients:
            if client.share_decoder and client.tuning:
                first = firsts.setdefault((client.task, client.decoder), client)
                assert first.tuning
                for key, ours, theirs in [
                    ("language_model", client.language_model, first.language_model),
                    ("tuning.rank", client.tuning.rank, first.tuning.rank),
                    ("tuning.bridge", client.tuning.bridge, first.tuning.bridge),
                ]:
                    if ours != theirs:
                        raise ValueError(f"{first.name} and {client.name} share a decoder. Give both the same {key}")
        return self

    @model_validator(mode="after")
    def _check_verdicts(self) -> Self:
        if self.privacy.adds_noise and any(client.share_verdict for client in self.clients):
            key = "epsilon" if self.privacy.epsilon else "noise"
            raise ValueError(f"share_verdict sends scores, which privacy.{key} would not cover. Turn one of them off")
        if self.privacy.epsilon and not (self.model.concept_map and any(client.on_aimnet for client in self.clients)):
            raise ValueError("under privacy.epsilon only the concept map is shared, and no site has one. Turn it on")
        return self

    @model_validator(mode="after")
    def _check_secure_aggregation(self) -> Self:
        if not self.privacy.secure_aggregation:
            return self
        sums = Counter(f"do {client.task}" for client in self.clients if self.averages_stages(client))
        sums.update("can teach the concept map" for c in self.clients if c.on_aimnet and self.model.concept_map)
        own = Counter(
            (part.group_for(c.task, c.decoder), f"share a {c.decoder} {part.name.removeprefix(f'{c.decoder} ')}")
            for c in self.clients
            for part in self.own_parts_of(c)
        )
        for what, count in [*sums.items(), *((what, count) for (_, what), count in own.items())]:
            if count < MIN_HIDDEN:
                raise ValueError(
                    f"privacy.secure_aggregation hides a site in a sum of {MIN_HIDDEN} or more, and only "
                    f"{count} {what}: with two, each can subtract its own update. Add sites, or turn it off"
                )
        if self.strategy.needs_each_update:
            raise ValueError(
                f"privacy.secure_aggregation gives the server only a sum, and {self.strategy.name} may need each "
                "site's own update. If their mean is enough for it, set strategy.only_mean. If not, remove one of them"
            )
        if not self.strategy.can_be_masked:
            raise ValueError(
                "privacy.secure_aggregation gives the server only a sum in its own encoding, so it cannot go "
                "with a robust strategy or a lower precision. Turn one of them off"
            )
        return self

    def averages_stages(self, member: Member) -> bool:
        """Averaged stages can harm a site unlike its partners, so a default decoder keeps them unless it is shared."""
        if self.privacy.epsilon or not member.entry.has_stages:
            return False
        if self.model.average_stages is not None:
            return member.on_aimnet and self.model.average_stages
        is_wanted = member.entry.averages_stages or member.share_decoder or self.model.encoder != "none"
        return member.on_aimnet and (is_wanted or self.strategy.is_flowers)  # which would have nothing to act on

    def own_parts_of(self, member: Member) -> list[OwnPart]:
        """No group's effect on trained weights has a bound, so under privacy.epsilon they all stay at home."""
        return [] if self.privacy.epsilon else member.own_parts

    def fewest_in_a_sum(self, sites: int) -> int:
        """Of a masked part's `sites`. Under privacy.epsilon they divide the noise, so only a few may be missing."""
        is_divided = self.privacy.epsilon and self.strategy.fraction == 1
        return max(MIN_HIDDEN, sites - max(1, sites // 10)) if is_divided else MIN_HIDDEN

    def masks_a_sum_of(self, sites: int) -> bool:
        return self.privacy.secure_aggregation is not False and sites >= MIN_HIDDEN and self.strategy.can_be_masked

    def agreement(self) -> "Agreement":
        """Without anything that a subclass knows about the clients' data."""
        members = [{key: getattr(client, key) for key in Member.model_fields} for client in self.clients]
        return Agreement.model_validate({key: getattr(self, key) for key in Plan.model_fields} | {"clients": members})


class Federation(Agreement):
    clients: tuple[ClientSettings, ...] = Field(min_length=1, max_length=MAX_CLIENTS)
    partition: Annotated[PartitionSettings | None, Earlier(None)] = None  # then the clients differ only in name
