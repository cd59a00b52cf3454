"""No network at all: each cell is its own pixels. For the demo, and for Mamba-ND on pixels."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from fedaim.features.backbones.base import Backbone


class PixelBackbone(Backbone):
    def __init__(self, grid: int) -> None:
        super().__init__("pixels", grid)
        self.patch = max(8, 96 // grid)
        self.batch_size = 64

    def features(self, images: Sequence[Image]) -> Tensor:
        return torch.cat([self._patches(images, 1), self._patches(images, self.grid)], dim=1)

    def _patches(self, images: Sequence[Image], grid: int) -> Tensor:
        side = grid * self.patch
        pixels = np.stack([np.asarray(image.resize((side, side), Resampling.BILINEAR)) for image in images])
        cells = torch.from_numpy(pixels).view(-1, grid, self.patch, grid, self.patch, 3).transpose(2, 3)
        return cells.reshape(len(images), grid * grid, -1) / 127.5 - 1
