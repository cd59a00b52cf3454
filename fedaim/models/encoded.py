"""What aimNet hands to a decoder."""

from dataclasses import dataclass, replace

from torch import Tensor
from torch.nn import functional as F


@dataclass
class Encoded:
    memory: Tensor  # (B, 36, width), aimNet's output
    word_vectors: Tensor  # (words and concepts, width)
    regions: Tensor | None  # (B, 36, 6), the columns of `features.regions`, if there are boxes
    images: Tensor  # (B, F), as the concept map reads them
    scores: Tensor | None = None  # (B, concepts), the detector's own
    evidence: Tensor | None = None  # (B, concepts + 1), how far above usual; the last is 0, for other words
    top: Tensor | None = None  # (B, 36), the concepts that aimNet was given
    whole: Tensor | None = None  # (B, F), the whole-image vector, standardised
    said: Tensor | None = None  # (B, positions, concepts + 1), whether a caption has named each by then

    def embed(self, ids: Tensor) -> Tensor:
        return look_up(ids, self.word_vectors)

    def of(self, images: Tensor) -> "Encoded":
        parts = {name: part for name, part in vars(self).items() if part is not None and name != "word_vectors"}
        return replace(self, **{name: part.index_select(0, images) for name, part in parts.items()})


def look_up(ids: Tensor, vectors: Tensor) -> Tensor:
    return F.embedding(ids, vectors) * vectors.shape[1] ** 0.5
