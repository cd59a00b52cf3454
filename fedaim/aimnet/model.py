"""aimNet (Liu et al., AAAI 2020): aligning, integrating and mapping of visual features and concept words."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.blocks import AttentionBlock
from fedaim.aimnet.dropout import Dropout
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
            self.encoder = MambaND(settings.width, settings.encoder_depth, order=settings.encoder_order)
            for name, parameter in self.encoder.named_parameters():
                if name.endswith("out_proj.weight"):  # like the attention blocks, start as the identity
                    nn.init.zeros_(parameter)

    def forward(self, features: Tensor, kept: Tensor | None = None) -> Tensor:
        """`kept` lists the regions that are wanted, if not all are."""
        if kept is not None and self.grid == REGION_GRID and isinstance(self.encoder, nn.Identity):
            regions = self.cell(features[:, 1 + kept]) + self.positions[kept]
        else:
            regions = self._regions(features) if kept is None else self._regions(features)[:, kept]
        return regions + self.whole(self.dropout(features[:, :1]))

    def _regions(self, features: Tensor) -> Tensor:
        cells = (self.cell(features[:, 1:]) + self.positions).unflatten(1, (self.grid, self.grid))
        cells = self.encoder(cells)  # (B, grid, grid, width)
        if self.grid != REGION_GRID:
            cells = F.adaptive_avg_pool2d(cells.movedim(-1, 1), REGION_GRID).movedim(1, -1)
        return cells.flatten(1, 2)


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

    def forward(self, features: Tensor, concepts: Tensor | None, kept: Tensor | None = None) -> Tensor:
        """features (B, 1 + cells, F) and embedded concepts (B, 36, width), best first > (B, 36, width)

        With `kept`, only those of the 36 regions take part. `concepts` then holds those ranks alone.
        """
        visual = self.visual(features, kept)
        if concepts is None or self.ranks is None:
            mapped = self.mapping(visual)
        else:
            textual = concepts + (self.ranks if kept is None else self.ranks[kept])
            for stage in (self.aligning, self.integrating):
                if stage is not None:
                    visual, textual = stage(visual, textual)
            mapped = self.mapping(visual) + self.mapping(textual)
        return F.layer_norm(mapped, mapped.shape[-1:])
