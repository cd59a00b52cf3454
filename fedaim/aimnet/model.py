"""aimNet (Liu et al., AAAI 2020): aligning, integrating and mapping of visual features and concept words."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.blocks import AttentionBlock
from fedaim.aimnet.dropout import Dropout
from fedaim.aimnet.frames import pool_frames
from fedaim.aimnet.mamba.encoder import MambaND
from fedaim.settings.model import REGION_GRID, REGIONS, ModelSettings


class Aligning(nn.Module):
    """Each modality attends to the other."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.visual, self.textual = AttentionBlock(settings), AttentionBlock(settings)

    def forward(self, visual: Tensor, textual: Tensor) -> tuple[Tensor, Tensor]:
        return self.visual(visual, textual), self.textual(textual, visual)


class Integrating(Aligning):
    """Each modality attends to itself."""

    def forward(self, visual: Tensor, textual: Tensor) -> tuple[Tensor, Tensor]:
        return self.visual(visual, visual), self.textual(textual, textual)


class VisualInput(nn.Module):
    """From a backbone's grid to 36 regions, each of which also knows the whole image."""

    def __init__(self, settings: ModelSettings, feature_width: int, grid: int) -> None:
        super().__init__()
        self.grid = grid
        self.cell = nn.Linear(feature_width, settings.width)
        self.whole = nn.Linear(feature_width, settings.width, bias=False)
        self.dropout = Dropout(settings.dropout)
        self.positions = nn.Parameter(0.1 * torch.randn(grid * grid, settings.width))
        self.encoder: nn.Module = nn.Identity()
        if settings.encoder == "mamba-nd":
            order, layer = settings.encoder_order, settings.encoder_layer
            self.encoder = MambaND(settings.width, settings.encoder_depth, dimensions=3, order=order, layer=layer)
            for name, parameter in self.encoder.named_parameters():
                if name.endswith("out_proj.weight"):  # like the attention blocks, start as the identity
                    nn.init.zeros_(parameter)

    def forward(self, frames: Tensor, lengths: Tensor, kept: Tensor | None = None) -> Tensor:
        """`kept` lists the regions that are wanted, if not all are."""
        if frames.shape[1] > 1:
            regions = self._of_frames(frames, lengths)
            return regions if kept is None else regions[:, kept]
        features = frames[:, 0]
        if kept is not None and self.grid == REGION_GRID and isinstance(self.encoder, nn.Identity):
            regions = self.cell(features[:, 1 + kept]) + self.positions[kept]
        else:
            regions = self._regions(frames)[:, 0]
            regions = regions if kept is None else regions[:, kept]
        return regions + self.whole(self.dropout(features[:, :1]))

    def _of_frames(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Samples of one length go together, so that no scan and no mean ever meets padding."""
        parts = []
        for length in lengths.unique().tolist():
            frames = features[lengths == length, :length]
            parts.append(pool_frames(self._regions(frames) + self.whole(self.dropout(frames[:, :, :1]))))
        return torch.cat(parts).index_select(0, lengths.argsort(stable=True).argsort())

    def _regions(self, features: Tensor) -> Tensor:
        """(B, T, 1 + cells, F) > (B, T, 36, width)"""
        cells = (self.cell(features[:, :, 1:]) + self.positions).unflatten(2, (self.grid, self.grid))
        cells = self.encoder(cells).flatten(0, 1)  # (B x T, grid, grid, width)
        if self.grid != REGION_GRID:
            cells = F.adaptive_avg_pool2d(cells.movedim(-1, 1), REGION_GRID).movedim(1, -1)
        return cells.flatten(1, 2).unflatten(0, features.shape[:2])


class AimNet(nn.Module):
    """The shared encoder, with one task's mapping. With only mapping on, it is the paper's baseline."""

    def __init__(self, settings: ModelSettings, feature_width: int, grid: int) -> None:
        super().__init__()
        width = settings.width
        self.visual = VisualInput(settings, feature_width, grid)
        self.ranks = nn.Parameter(0.1 * torch.randn(REGIONS, width)) if settings.uses_concepts else None
        self.aligning = Aligning(settings) if settings.aligning else None
        self.integrating = Integrating(settings) if settings.integrating else None
        self.mapping: nn.Module = nn.Identity()
        if settings.mapping:
            self.mapping = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))

    def forward(self, frames: Tensor, lengths: Tensor, concepts: Tensor | None, kept: Tensor | None = None) -> Tensor:
        """frames (B, T, 1 + cells, F) and embedded concepts (B, 36, width), best first > (B, 36, width)

        With `kept`, only those of the 36 regions take part. `concepts` then holds those ranks alone.
        """
        visual = self.visual(frames, lengths, kept)
        if concepts is None or self.ranks is None:
            mapped = self.mapping(visual)
        else:
            textual = concepts + (self.ranks if kept is None else self.ranks[kept])
            for stage in (self.aligning, self.integrating):
                if stage is not None:
                    visual, textual = stage(visual, textual)
            mapped = self.mapping(visual) + self.mapping(textual)
        return F.layer_norm(mapped, mapped.shape[-1:])
