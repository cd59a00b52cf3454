"""What only some models can do. A model takes one of these as a further base class, and callers test for it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from PIL.Image import Image
from torch import Tensor

from fedaim.aimnet.map_learning import MapTeacher
from fedaim.data.samples import Sample
from fedaim.eval.results import Pointer
from fedaim.features.backbones import Backbone
from fedaim.features.batches import Batches, Groups
from fedaim.features.cache import FeatureCache, open_cache
from fedaim.features.seen import Seen
from fedaim.models.seam import LocalModel, Loss
from fedaim.models.text.spelling import spelling_vectors

CANNOT_LOOK = "This kind of model cannot show where it looked."


class Validation(Protocol):
    validation: Batches

    def validate(self) -> float:
        """The model's main metric there, as it is now."""


class UsesMap(ABC):
    """It can teach the concept map, and draws on it as far as validation bears that out."""

    @abstractmethod
    def map_teacher(self, train: Batches) -> MapTeacher | None:
        """This data, ready to teach the map. None if the settings turn that off."""

    @abstractmethod
    def calibrate(self, train: Batches, judge: Validation) -> float | None:
        """Makes its last choices by their validation score. Returns the map's weight, if it has one."""


@dataclass
class Explanation:
    """What a report shows beside one prediction."""

    concepts: list[str] = field(default_factory=list)
    pointers: list[Pointer] = field(default_factory=list)


class Explaining(ABC):
    """It can give evidence for what it says, and tell what is unlike its training data."""

    @abstractmethod
    def explain(self, seen: Seen, predictions: Sequence[str]) -> list[Explanation]:
        """For one prediction about each image."""

    @abstractmethod
    def concepts_behind(self, seen: Seen, said: Sample) -> list[str]:
        """Those that the model found in one image and that bore on `said`, the weightiest first."""

    @abstractmethod
    def look(self, pictures: Sequence[Image], seen: Seen, said: Sample) -> Image:
        """One sample's pictures, darkened wherever they gave `said` no support."""

    @abstractmethod
    def image_vectors(self, seen: Seen) -> Tensor:
        """(B, any width), near each other for images that are alike."""

    def question_vectors(self, questions: Sequence[str]) -> Tensor:
        """Likewise."""
        return spelling_vectors(questions)

    def doubts(self, question: str) -> list[str]:
        """Why an answer to this question would mean little."""
        return []


@dataclass(frozen=True)
class Pass:
    """Some of a batch's images, which go through the model together."""

    images: Sequence[int]
    groups: Groups
    share: float  # of the batch's loss


class Tuned(ABC):
    """A large pretrained model with a small trained part."""

    @abstractmethod
    def own_extractor(self) -> Backbone:
        """As `Family.own_extractor` gave it."""

    @abstractmethod
    def passes(self, groups: Groups) -> list[Pass]:
        """It takes a batch in several passes, and a site's processes divide those among them."""

    @abstractmethod
    def side_losses(self) -> Sequence[Loss]:
        """Each gets steps of its own after those of `loss`, in every round."""

    @abstractmethod
    def export_plain(self, folder: Path) -> dict[str, Any]:
        """Writes files that run without fedaim. Returns facts for the model card."""


def cache_for(model: LocalModel, backbone: Backbone) -> FeatureCache:
    return open_cache(backbone, model.own_extractor() if isinstance(model, Tuned) else None)


def doubts_of(model: LocalModel, question: str) -> list[str]:
    return model.doubts(question) if isinstance(model, Explaining) else []
