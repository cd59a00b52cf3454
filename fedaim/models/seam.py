"""All that every model has: `LocalModel`, and the `Family` that makes one. `abilities` holds what only some have.

A batch is what is `Seen` of its images, beside their samples. Each sample says by its question which task it has.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fedaim.aimnet.shared import InputShape
from fedaim.data.samples import Dataset, Sample
from fedaim.eval.task import task_of
from fedaim.features.backbones import Backbone
from fedaim.features.batches import Batches, Groups
from fedaim.features.extraction import FeatureFacts, Features
from fedaim.features.pretrained import Pretrained
from fedaim.features.seen import Seen
from fedaim.machine.devices import autocast
from fedaim.settings.base import Task
from fedaim.settings.member import Member
from fedaim.settings.model import FeatureSettings
from fedaim.settings.schema import Plan
from fedaim.storage.checkpoints import Arrays, State

PREDICTION_BATCH = 64
MIN_STEPS, ROUNDS_PER_EPOCH, VALIDATION_IMAGES = 8, 4, 1_000
Loss = Callable[[Seen, Groups], Tensor]


@dataclass(frozen=True)
class Schedule:
    batch_size: int
    steps: int  # of one round
    validate_every: int  # rounds
    validation_images: int
    side: "Schedule | None" = None  # of the side losses, if theirs is another


class LocalModel(nn.Module, ABC):
    tasks: tuple[Task, ...]
    # Prefixes of pretrained weights that never change. They are never sent or stored: the family loads them.
    frozen: tuple[str, ...] = ()
    weight_decay = 0.1  # of its matrices
    takes_steps = True  # of an optimiser
    input_shape: InputShape | None = None  # what aimNet is built for, if the model uses it
    notes: tuple[str, ...] = ()  # what the user should know of how it was built

    @abstractmethod
    def loss(self, seen: Seen, groups: Groups) -> Tensor: ...

    @abstractmethod
    def predict(self, seen: Seen, groups: Groups, quick: bool = False) -> list[str]:
        """One text for each sample, in order. `quick` trades a little quality for speed."""

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """JSON values from which `Family.rebuild` makes this model again, but for its weights."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def task_for(self, question: object) -> Task | None:
        """Which of its tasks a sample with this question, or with none, belongs to."""
        return next((task for task in self.tasks if task_of(task).asks == bool(question)), None)

    @torch.inference_mode()
    def predict_all(self, batches: Batches, quick: bool = False) -> list[str]:
        """One text for each of `batches.samples`."""
        self.eval()
        predictions = []
        for seen, groups in batches.in_order(PREDICTION_BATCH):
            with autocast(self.device):
                predictions += self.predict(seen.to(self.device), groups, quick)
        return predictions

    def rank(self, seen: Seen, groups: Groups, top: int) -> list[dict[str, float]]:
        """For each sample, its likeliest answers or its one caption, with the model's own probabilities, in order.

        With a `top` of 1 the text is the one that `predict` gives.
        """
        return [{text: 1.0} for text in self.predict(seen, groups)]

    # Training

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if not name.startswith(self.frozen)}

    def shareable(self) -> dict[str, nn.Parameter]:
        """By the names that they travel under. The agreement's parts say which of them do."""
        return self.trainable()

    def rate_of(self, parameter: str) -> float:
        """The multiple of the learning rate that a parameter trains at."""
        return 1.0

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For the optimiser, each with its `rate`."""
        alike = defaultdict(list)
        for name, parameter in self.trainable().items():
            is_matrix = parameter.ndim > 1 and not name.endswith("A_log")  # that is Mamba's table of decay rates
            alike[self.weight_decay if is_matrix else 0.0, self.rate_of(name)].append(parameter)
        return [{"params": members, "weight_decay": decay, "rate": rate} for (decay, rate), members in alike.items()]

    def row_names(self) -> Mapping[str, Sequence[str]]:
        """For each parameter or buffer with a row for each word or answer: what the rows stand for."""
        return {}

    def statistics(self) -> Mapping[str, Tensor]:
        """The buffers, made from a site's data, that its weights have been trained to rely on."""
        return {}

    # State

    def weights(self) -> Arrays:
        own = ((name, tensor) for name, tensor in self.state_dict().items() if not name.startswith(self.frozen))
        return {name: tensor.cpu().numpy().copy() for name, tensor in own}

    def load_weights(self, weights: Arrays) -> None:
        frozen = {name: tensor for name, tensor in self.state_dict().items() if name.startswith(self.frozen)}
        self.load_state_dict(frozen | {name: torch.from_numpy(array) for name, array in weights.items()})

    def state(self) -> State:
        return State(self.weights())

    def restore(self, state: State) -> None:
        self.load_weights(state.arrays)


@dataclass(frozen=True)
class Stage:
    """More rounds after the federation's, at home. Its model is kept only if it validates better."""

    name: str
    rounds: int
    rate: float  # a multiple of the learning rate
    loss: Loss


@dataclass(frozen=True)
class Arm:
    """An arm of a comparison in which each site trains alone, with other settings."""

    changes: Mapping[str, Any]  # to [model]
    is_ablation: bool = False  # trained only when asked for
    client: Mapping[str, Any] = field(default_factory=dict)  # changes to the client, by keys such as "tuning.rank"


@dataclass(frozen=True)
class Cost:
    """Floating-point operations for one image, and the sizes of what is stored."""

    dtype: torch.dtype
    extraction: float  # by the family's own extractor
    training: float
    prediction: float
    cached_numbers: int
    trained_weights: int


class Family(ABC):
    arms: ClassVar[Mapping[str, Arm]] = {}

    def extractor(self, plan: Plan, member: Member) -> FeatureSettings:
        return plan.features

    def own_extractor(self, member: Member) -> Backbone | None:
        """A second one, which is no part of the agreement. Its features come as `Seen.own`."""
        return None

    def schedule(self, plan: Plan, member: Member, images: int) -> Schedule:
        training = plan.training
        steps = training.steps or max(MIN_STEPS, round(images / training.batch_size / ROUNDS_PER_EPOCH))
        return Schedule(training.batch_size, steps, training.validate_every, VALIDATION_IMAGES)

    def step_cost(self, member: Member, images: int) -> float:
        """For a forecast, beside one of the paper's decoders."""
        return member.entry.step_cost

    def cost(self, plan: Plan, member: Member, dataset: Dataset) -> Cost | None:
        """For a forecast, if the model is unlike a decoder on aimNet."""
        return None

    def pretrained(self, plan: Plan, member: Member) -> list[Pretrained]:
        """The pretrained models that `build` loads, besides the extractor's."""
        return []

    def check(self, member: Member, features: Features) -> None:  # noqa: B027
        """Raise on whatever can be known to fail before the features are extracted."""

    @abstractmethod
    def build(self, plan: Plan, member: Member, train: Batches, facts: FeatureFacts) -> LocalModel:
        """An untrained model. The start of its own parts may be sent, so it must not depend on `train`."""

    @abstractmethod
    def rebuild(self, description: Mapping[str, Any], source: str) -> LocalModel:
        """`source` names the file, for errors."""

    def common_description(
        self, description: Mapping[str, Any], cohorts: Sequence[Sequence[Sample]]
    ) -> dict[str, Any] | None:
        """For an export: without any text that only one group's samples have. None if nothing could then be said.

        `LocalModel.row_names` says which weights go with those texts.
        """
        return dict(description)

    def last_stage(self, plan: Plan, model: LocalModel, train: Batches) -> Stage | None:
        return None
