"""What a model is given of a batch's images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Seen:
    """Each sample's cached features. A picture is a sample of one frame."""

    frames: Tensor  # (B, T, rows, F), with zeros after a sample's last frame
    lengths: Tensor  # (B,)
    own: "Seen | None" = None  # from the model's own extractor, if it has one beside the agreed one
    keys: tuple[str, ...] = ()  # in the cache, for a batch as it came from there

    @classmethod
    def of(cls, samples: Sequence[np.ndarray]) -> "Seen":
        """Each is (rows, F), or (T, rows, F)."""
        each = [sample.reshape(-1, *sample.shape[-2:]) for sample in samples]
        frames = np.zeros((len(each), max(map(len, each)), *each[0].shape[1:]), each[0].dtype)
        for row, sample in zip(frames, each, strict=True):
            row[: len(sample)] = sample
        return cls(torch.from_numpy(frames), torch.tensor([len(sample) for sample in each]))

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, samples: Any) -> "Seen":
        """A slice or a list of places."""
        return Seen(self.frames[samples], self.lengths[samples], self.own and self.own[samples])

    @property
    def device(self) -> torch.device:
        return self.frames.device

    def to(self, device: torch.device) -> "Seen":
        return Seen(self.frames.to(device), self.lengths.to(device), self.own and self.own.to(device), self.keys)

    @property
    def is_still(self) -> bool:
        return self.frames.shape[1] == 1

    def mean_frame(self) -> Tensor:
        """(B, rows, F)"""
        return self.frames[:, 0] if self.is_still else self.frames.float().sum(1) / self.lengths[:, None, None]

    def middle_frame(self) -> Tensor:
        """(B, rows, F)"""
        return self.frames[range(len(self)), self.lengths // 2]

    def each(self) -> list[Tensor]:
        """Each sample's own frames, (T, rows, F)."""
        return [frames[:length] for frames, length in zip(self.frames, self.lengths.tolist(), strict=True)]

    def tensors(self) -> dict[str, Tensor]:
        own = {f"own.{name}": tensor for name, tensor in self.own.tensors().items()} if self.own else {}
        return {"frames": self.frames.contiguous(), "lengths": self.lengths, **own}

    @classmethod
    def from_tensors(cls, named: Mapping[str, Tensor]) -> "Seen":
        own = cls(named["own.frames"], named["own.lengths"]) if "own.frames" in named else None
        return cls(named["frames"], named["lengths"], own)
