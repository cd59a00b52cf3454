"""Features of samples that have several frames.

A picture's are (rows, F), and a batch of pictures is (B, rows, F). With several frames they are (T, rows, F), and a
batch is (B, T, rows, F), in which NaN fills the frames that a sample lacks.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from fedaim.data.samples import Dataset


def padded(samples: Sequence[np.ndarray]) -> np.ndarray:
    if all(sample.ndim == 2 for sample in samples):
        return np.stack(samples)
    frames = [sample.reshape(-1, *sample.shape[-2:]) for sample in samples]
    batch = np.full((len(frames), max(map(len, frames)), *frames[0].shape[1:]), np.nan, frames[0].dtype)
    for row, sample in zip(batch, frames, strict=True):
        row[: len(sample)] = sample
    return batch


def lengths_of(features: Tensor) -> Tensor:
    """(B, T, rows, F) > (B,)"""
    return features[:, :, 0, 0].isnan().logical_not().sum(1)


def mean_frame(features: Tensor) -> Tensor:
    """(B, rows, F)"""
    if features.ndim == 3:
        return features
    return features.float().nan_to_num().sum(1) / lengths_of(features)[:, None, None]  # far quicker than nanmean


def middle_frame(features: Tensor) -> Tensor:
    """(B, rows, F)"""
    return features if features.ndim == 3 else features[range(len(features)), lengths_of(features) // 2]


def sampling_notes(dataset: Dataset, most: int, setting: str = "features.frames") -> list[str]:
    lengths = [length for length in dataset.lengths.values() if length > most]
    if not lengths:
        return []
    return [
        f"{len(lengths):,} samples have up to {max(lengths):,} frames. {most}, evenly spaced, are used ({setting})."
    ]
