"""No network at all: each cell is its own pixels. For the demo, and for clips."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from fedaim.features.backbones.base import Backbone

SMALL_PIXELS, SMALL_PATCH = "small-pixels", 4  # what the decoder `motion` reads, as it takes every frame


class PixelBackbone(Backbone):
    def __init__(self, grid: int, name: str = "pixels") -> None:
        super().__init__(name, grid)
        self.patch = SMALL_PATCH if name == SMALL_PIXELS else max(8, 96 // grid)
        self.batch_size = 64

    def features(self, images: Sequence[Image]) -> Tensor:
        return torch.cat([self._patches(images, 1), self._patches(images, self.grid)], dim=1)

    def _patches(self, images: Sequence[Image], grid: int) -> Tensor:
        side = grid * self.patch
        pixels = np.stack([np.asarray(image.resize((side, side), Resampling.BILINEAR)) for image in images])
        cells = torch.from_numpy(pixels).view(-1, grid, self.patch, grid, self.patch, 3).transpose(2, 3)
        return cells.reshape(len(images), grid * grid, -1) / 127.5 - 1
