"""Two extractors' features as one array: the first's rows, then the second's numbers folded into more such rows."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from fedaim.data.images.pictures import Source
from fedaim.data.samples import Dataset
from fedaim.features.cache import Extractor, FeatureCache


class JoinedCache(FeatureCache):
    """Each extractor keeps its own files, so sites with only the first share those."""

    def __init__(self, first: Extractor, second: Extractor) -> None:
        super().__init__(first)
        self.second = FeatureCache(second)

    def fill(self, dataset: Dataset) -> None:
        super().fill(dataset)
        self.second.fill(dataset)

    def load(self, digests: Sequence[str]) -> np.ndarray:
        return _join(super().load(digests), self.second.load(digests))

    def extract(self, sources: Sequence[Source]) -> np.ndarray:
        return _join(super().extract(sources), self.second.extract(sources))


def open_cache(first: Extractor, second: Extractor | None) -> FeatureCache:
    return JoinedCache(first, second) if second else FeatureCache(first)


def _join(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if first.ndim == 4 or second.ndim == 4:  # each takes its own number of frames
        length = max(part.shape[1] for part in (first, second) if part.ndim == 4)
        first, second = (_to_length(part, length) for part in (first, second))
    leading, width = first.shape[:-2], first.shape[-1]
    flat = second.reshape(*leading, -1)
    folded = np.pad(flat, [*[(0, 0)] * len(leading), (0, -flat.shape[-1] % width)]).reshape(*leading, -1, width)
    return np.concatenate([first, folded], axis=-2)


def _to_length(batch: np.ndarray, length: int) -> np.ndarray:
    batch = batch if batch.ndim == 4 else batch[:, None]
    return np.pad(batch, [(0, 0), (0, length - batch.shape[1]), (0, 0), (0, 0)], constant_values=np.nan)


def apart(features: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The first extractor's features and the second's, which have this shape for each image."""
    size = shape[0] * shape[1]
    rows = -(-size // features.shape[-1])
    return features[..., :-rows, :], features[..., -rows:, :].flatten(-2)[..., :size].unflatten(-1, shape)
