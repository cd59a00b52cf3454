"""The shared encoder for clips: a stem of space-time patches, Mamba-ND, and then one vector for each moment."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.blocks import zeroed
from fedaim.aimnet.dropout import Dropout
from fedaim.aimnet.mamba.encoder import MambaND
from fedaim.settings.model import ModelSettings

STEM_WIDTH, MOMENT_WIDTH = 24, 128
STILLEST = 0.01  # a clip's motion is scaled up to a deviation of 1, but from no less than this


def token_width(settings: ModelSettings) -> int:
    """About a quarter of aimNet's, in a size that six directions can divide."""
    return 3 * math.ceil(settings.width / 12)


class Stem(nn.Module):
    """Each token sees 2 x 2 cells of four frames, and the next one in time starts two frames later."""

    def __init__(self, cell_width: int, grid: int, width: int) -> None:
        super().__init__()
        self.grid, self.side = grid, math.ceil(grid / 2)
        self.early, self.late = (nn.Linear(2 * cell_width, STEM_WIDTH, bias=False) for _ in range(2))
        self.still = zeroed(nn.Linear(cell_width, STEM_WIDTH))
        self.merge = nn.Linear(4 * STEM_WIDTH, width)
        self.places = nn.Parameter(0.02 * torch.randn(self.side, self.side, width))

    def forward(self, clips: Tensor) -> Tensor:
        """(B, T, cells, pixels) > (B, T / 2, side, side, width), rounded up"""
        pairs, usual = self._pairs(clips)
        cells = F.gelu(self.early(pairs[:-1]) + self.late(pairs[1:]) + self.still(usual))
        return self.merge(cells.flatten(-2)).transpose(0, 1).contiguous() + self.places

    def _pairs(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        """The motion, (1 + T / 2, B, side, side, 4, 2 x pixels), and the mean frame. Time comes first, for slicing."""
        cells, odd = clips.unflatten(2, (self.grid, self.grid)), self.grid % 2
        cells = F.pad(cells, (0, 0, 0, odd, 0, odd)) if odd else cells
        blocks = cells.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).transpose(3, 4).movedim(1, 0)
        usual, length = blocks.mean(0), len(blocks)
        pairs = clips.new_zeros(1 + math.ceil(length / 2), *usual.shape[:-1], 2, usual.shape[-1])
        torch.sub(blocks[0::2], usual, out=pairs[:-1, ..., 1, :])
        torch.sub(blocks[1::2], usual, out=pairs[1 : 1 + length // 2, ..., 0, :])
        by_clip = pairs.flatten(2)
        spread = torch.linalg.vector_norm(by_clip, dim=2).norm(dim=0) / math.sqrt(clips[0].numel())
        by_clip /= spread.clamp(min=STILLEST)[:, None]
        return pairs.flatten(-2).flatten(4, 5), usual.flatten(3, 4)


class MotionEncoder(nn.Module):
    def __init__(self, settings: ModelSettings, cell_width: int, grid: int) -> None:
        super().__init__()
        width = token_width(settings)
        self.stem = Stem(cell_width, grid, width)
        self.moment = nn.Sequential(
            nn.LayerNorm(width),
            nn.Flatten(2),
            Dropout(min(0.9, 2 * settings.dropout)),
            nn.Linear(self.stem.side**2 * width, MOMENT_WIDTH),
            nn.GELU(),
        )
        self.encoder: nn.Module = nn.Identity()
        if settings.encoder == "mamba-nd":
            order, layer = settings.encoder_order, settings.encoder_layer
            self.encoder = MambaND(width, settings.encoder_depth, dimensions=3, order=order, layer=layer, expand=1)

    def forward(self, clips: Tensor) -> Tensor:
        """Clips of one length, (B, T, cells, pixels) > (B, T / 2, MOMENT_WIDTH)"""
        return self.moment(self.encoder(self.stem(clips)))
