"""The authors' ImageNet backbones, 2D-S/8 and 2D-B/8."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.mamba.encoder import MambaND

WIDTHS = {"2d-s": 384, "2d-b": 768}
PATCH, GRID, DEPTH, MERGE_AFTER = 8, 28, 24, 9


class MambaNDImageModel(nn.Module):
    """`preset` is "2d-s" or "2d-b". Takes images (batch, 3, height, width) with ImageNet's normalisation."""

    def __init__(self, preset: str = "2d-s") -> None:
        super().__init__()
        if preset.lower() not in WIDTHS:
            raise ValueError(f"'{preset}' is not a preset. Choose from: {', '.join(WIDTHS)}.")
        width = WIDTHS[preset.lower()]
        self.patches = nn.Conv2d(3, width, PATCH, stride=PATCH)
        self.positions = nn.Parameter(0.02 * torch.randn(1, GRID * GRID, width))
        self.encoder = MambaND(width, DEPTH, merge_after=[MERGE_AFTER], normalised_residual=True)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.pooled_norm = nn.LayerNorm(width, eps=1e-6)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The grid (batch, height / 16, width / 16, channels), and its pooled vector."""
        patches = self.patches(images)
        positions = self.positions.mT.unflatten(2, (GRID, GRID))
        if patches.shape[2:] != positions.shape[2:]:
            positions = F.interpolate(positions, patches.shape[2:], mode="bicubic")
        grid = self.norm(self.encoder((patches + positions).movedim(1, -1)))
        return grid, self.pooled_norm(grid.mean((1, 2)))
