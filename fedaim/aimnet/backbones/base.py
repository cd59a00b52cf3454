"""What all backbones have in common."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional as F

from fedaim.devices import pick_device


class Backbone(ABC):
    has_text_side = False

    def __init__(self, weights_id: str, grid: int) -> None:
        self.grid = grid
        self.key = f"{weights_id}-{grid}x{grid}"
        self.device = pick_device()
        # On a CPU, small batches stay in cache and are no slower.
        self.batch_size = 64 if self.device.type == "cuda" else 4

    @torch.no_grad()
    def extract(self, images: Sequence[Image]) -> np.ndarray:
        """(images, 1 + grid * grid, width) in float16, exactly as the cache would hand it back."""
        return self.features(images).half().cpu().numpy()

    @abstractmethod
    def features(self, images: Sequence[Image]) -> Tensor: ...

    def embed_words(self, words: Sequence[str]) -> np.ndarray:
        """(words, width), in the space of the whole-image vector. Needs `has_text_side`."""
        raise NotImplementedError

    def unload(self) -> None:
        """Give the weights' memory back; they load again if needed."""
        self.__dict__.pop("model", None)

    def pool(self, feature_map: Tensor) -> Tensor:
        """(B, C, H, W) > (B, 1 + grid * grid, C)"""
        cells = F.adaptive_avg_pool2d(feature_map, self.grid).flatten(2)
        return torch.cat([feature_map.mean((2, 3))[..., None], cells], dim=2).mT


def content_id(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(files):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
