"""All that training, a site and inference know of a model: `LocalModel`, and the `Family` that makes one.

A batch is an image's cached features beside its samples. Only the family's extractor and model read the features,
so they may have any shape, and each sample says by its question which task it belongs to.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from torch import Tensor, nn

from fedaim.aimnet.map_learning import MapTeacher
from fedaim.aimnet.shared import InputShape
from fedaim.data.samples import Dataset, Sample
from fedaim.errors import FedaimError
from fedaim.eval.results import Pointer
from fedaim.features.backbones import Backbone
from fedaim.features.batches import Batches, Groups
from fedaim.features.extraction import FeatureFacts, Features
from fedaim.features.pretrained import Pretrained
from fedaim.machine.devices import autocast
from fedaim.settings.base import Task
from fedaim.settings.member import Member
from fedaim.settings.model import FeatureSettings
from fedaim.settings.schema import Plan
from fedaim.storage.checkpoints import Arrays, State

PREDICTION_BATCH = 64
WEIGHT_DECAY = 0.1
MIN_STEPS, ROUNDS_PER_EPOCH, VALIDATION_IMAGES = 8, 4, 1_000
Loss = Callable[[Tensor, Groups], Tensor]


@dataclass
class Explanation:
    """What a report shows beside one prediction."""

    concepts: list[str] = field(default_factory=list)
    pointers: list[Pointer] = field(default_factory=list)


@dataclass(frozen=True)
class Pass:
    """Some of a batch's images, which go through the model together."""

    images: Sequence[int]
    groups: Groups
    share: float  # of the batch's loss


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
    input_shape: InputShape | None = None  # what aimNet is built for, if the model uses it
    notes: tuple[str, ...] = ()  # what the user should know of how it was built

    @abstractmethod
    def loss(self, features: Tensor, groups: Groups) -> Tensor: ...

    @abstractmethod
    def predict(self, features: Tensor, groups: Groups, quick: bool = False) -> list[str]:
        """One text for each sample, in order. `quick` trades a little quality for speed."""

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """JSON values from which `Family.rebuild` makes this model again, but for its weights."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @torch.inference_mode()
    def predict_all(self, batches: Batches, quick: bool = False) -> list[str]:
        """One text for each of `batches.samples`."""
        self.eval()
        predictions = []
        for features, groups in batches.in_order(PREDICTION_BATCH):
            with autocast(self.device):
                predictions += self.predict(features.to(self.device), groups, quick)
        return predictions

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
            alike[WEIGHT_DECAY if is_matrix else 0.0, self.rate_of(name)].append(parameter)
        return [{"params": members, "weight_decay": decay, "rate": rate} for (decay, rate), members in alike.items()]

    def passes(self, groups: Groups) -> list[Pass] | None:
        """A large model takes a batch in several passes, and a site's processes divide those among them."""
        return None

    def side_losses(self) -> Sequence[Loss]:
        """Each gets steps of its own after those of `loss`, in every round."""
        return ()

    def map_teacher(self, train: Batches) -> MapTeacher | None:
        """If the model has the concept map: this data, ready to teach it."""
        return None

    def calibrate(self, train: Batches, validate: Callable[[], float]) -> float | None:
        """Make any last choices by their validation score. Returns the concept map's weight, if it has one."""
        return None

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

    # Use

    def own_extractor(self) -> Backbone | None:
        """As `Family.own_extractor` gave it."""
        return None

    def export_plain(self, folder: Path) -> dict[str, Any] | None:
        """Write files that run without fedaim, if this kind of model can. Returns facts for the model card."""
        return None

    def explain(self, features: Tensor, predictions: Sequence[str]) -> list[Explanation]:
        """For one prediction about each image."""
        return [Explanation() for _ in predictions]

    def rank(self, features: Tensor, groups: Groups, top: int) -> list[dict[str, float]]:
        """For each sample, its likeliest answers or its one caption, with the model's own probabilities, in order.

        With a `top` of 1 the text is the one that `predict` gives.
        """
        return [{text: 1.0} for text in self.predict(features, groups)]

    def image_vectors(self, features: Tensor) -> Tensor | None:
        """(B, any width), near each other for images that are alike."""
        return None

    def question_vectors(self, questions: Sequence[str]) -> Tensor | None:
        """Likewise."""
        return None

    def concepts_behind(self, features: Tensor, said: Sample) -> list[str]:
        """Those that the model found in one image and that bore on `said`, the weightiest first."""
        return []

    def doubts(self, question: str) -> list[str]:
        """Why an answer to this question would mean little."""
        return []

    def look(self, picture: Image, features: Tensor, said: Sample) -> Image:
        """The picture, darkened wherever it gave `said` no support."""
        raise FedaimError("This kind of model cannot show where it looked.")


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
        """A second one, which is no part of the agreement. Its features come joined to the first's."""
        return None

    def schedule(self, plan: Plan, member: Member, images: int) -> Schedule:
        training = plan.training
        steps = training.steps or max(MIN_STEPS, round(images / training.batch_size / ROUNDS_PER_EPOCH))
        return Schedule(training.batch_size, steps, training.validate_every, VALIDATION_IMAGES)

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
