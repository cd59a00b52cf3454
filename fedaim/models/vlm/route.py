"""A way to run the frozen model. The docs call the two kinds the plain path and the fast path."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fedaim.models.vlm.search import Beams, Reply
from fedaim.models.vlm.tower import OwnExtractor

Exchange = tuple[str, str]  # a prompt, and the reply that is taught


class Shown(NamedTuple):
    """One sample's images."""

    frames: Tensor  # (images, *Route.cached_shape)
    correction: Tensor | None  # to add to each image's tokens: (tokens or 1, width)


class Asked(NamedTuple):
    prompt: str
    longest: int  # tokens of a reply
    beams: Beams


class Route(ABC):
    name: str
    extractor: OwnExtractor
    cached_shape: tuple[int, int]  # for one image
    shares_image: bool  # an image goes through the model once for all its texts

    @abstractmethod
    def token_losses(self, network: Any, shown: Sequence[Shown], taught: Sequence[Sequence[Exchange]]) -> Tensor:
        """One for each token of each reply."""

    @abstractmethod
    def replies(self, network: Any, shown: Sequence[Shown], asked: Sequence[Sequence[Asked]]) -> list[list[Reply]]:
        """For each prompt in turn, the replies that its search finished, the best first."""
