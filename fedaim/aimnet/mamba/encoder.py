"""The stack of blocks."""

from collections.abc import Collection
from itertools import cycle

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.mamba.mixer import Mixer
from fedaim.settings.scan_orders import Direction, Layer, alternating, parse_order

TOKENS_AT_ONCE = 4_096


class MambaND(nn.Module):
    """Encodes a 1-D, 2-D or 3-D grid of tokens, (batch, *grid, width), of any size and aspect ratio.

    order: the blocks' directions, repeated as needed. W is the last axis, H and T those before it. Blocks
        in brackets, as in "[H+H-][W+W-]", read the same input and are summed. Default: "W+W-H+H-T+T-".
    layer: "standard" scans the block's direction; "bidirectional" that and its reverse; "nd-ssm" every
        direction; "multi-head" every direction, each over its own part of the channels.
    span: how many axes one sequence runs over. Fewer than `dimensions` factorises it: 1 scans each line alone.
    merge_after: the blocks, from 0, after which a 2-D grid is halved by merging 2 x 2 tokens.
    normalised_residual: a block returns n + mixer(n), with n its normalised input, as in the authors' models.
    """

    def __init__(
        self,
        width: int,
        depth: int,
        *,
        dimensions: int = 2,
        order: str | None = None,
        layer: Layer = "standard",
        span: int | None = None,
        states: int = 16,
        expand: int = 2,
        conv: int = 4,
        merge_after: Collection[int] = (),
        normalised_residual: bool = False,
    ) -> None:
        super().__init__()
        self.width, self.dimensions, self.normalised_residual = width, dimensions, normalised_residual
        span = dimensions if span is None else span
        if not 1 <= span <= dimensions <= 3:
            raise ValueError(f"Expected 1 <= span <= dimensions <= 3, not span {span} and {dimensions}.")
        if (merge_after and dimensions != 2) or (span < dimensions and layer in ("nd-ssm", "multi-head")):
            raise ValueError("Merging needs a 2-D grid, and layers that scan every axis need the whole span.")
        self.groups: list[range] = []
        directions: list[Direction] = []
        groups = cycle(parse_order(order or alternating(dimensions), dimensions))
        while (first := len(directions)) < depth:
            directions += next(groups)[: depth - first]
            self.groups.append(range(first, len(directions)))
        if not set(merge_after) <= {group[-1] for group in self.groups}:
            raise ValueError(f"merge_after {tuple(merge_after)} must name blocks that end a group.")
        self.layers = nn.ModuleList(
            Block(width, direction, layer, span, (states, expand, conv), dimensions) for direction in directions
        )
        self.merges = nn.ModuleDict({str(index): PatchMerging(width) for index in merge_after})

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.ndim != self.dimensions + 2 or tokens.shape[-1] != self.width:
            expected = f"(batch, {self.dimensions} grid axes, {self.width})"
            raise ValueError(f"Expected the shape {expected}, not {tuple(tokens.shape)}.")
        # Tensors that outgrow a CPU's cache cost more for each token, so a large batch goes through in parts.
        samples = max(1, TOKENS_AT_ONCE // max(1, tokens.shape[1:-1].numel()))
        if tokens.device.type != "cpu" or len(tokens) <= samples:
            return self._encode(tokens)
        return torch.cat([self._encode(part) for part in tokens.split(samples)])

    def _encode(self, tokens: Tensor) -> Tensor:
        for group in self.groups:
            normalised, mixed = zip(*(self.layers[index](tokens) for index in group), strict=True)
            tokens = sum(mixed, normalised[0] if self.normalised_residual else tokens)
            if str(group[-1]) in self.merges:
                tokens = self.merges[str(group[-1])](tokens)
        return tokens


class Block(nn.Module):
    def __init__(
        self, width: int, direction: Direction, layer: Layer, span: int, sizes: tuple[int, int, int], dimensions: int
    ) -> None:
        super().__init__()
        self.axis, self.apart = direction.axis, dimensions - span
        if self.apart:  # its axis will have been moved last
            direction = Direction(-1, direction.reverse)
        others = [other for (other,) in parse_order(alternating(dimensions), dimensions) if other != direction]
        scans = {
            "standard": [direction],
            "bidirectional": [direction, Direction(direction.axis, not direction.reverse)],
            "nd-ssm": [direction, *others],
            "multi-head": [direction, *others],
        }
        if layer not in scans:
            raise ValueError(f"'{layer}' is not a kind of layer. Choose from: {', '.join(scans)}.")
        self.norm = nn.LayerNorm(width)
        self.mixer = Mixer(width, scans[layer], layer == "multi-head", *sizes)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The normalised input, and the mixer's output."""
        normalised = self.norm(tokens)
        if not self.apart:
            return normalised, self.mixer(normalised)
        lined_up = normalised.movedim(self.axis - 1, -2)
        mixed = self.mixer(lined_up.flatten(0, self.apart))  # the slowest axes join the batch
        return normalised, mixed.view(lined_up.shape).movedim(-2, self.axis - 1)


class PatchMerging(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, H, W, C) > (B, H / 2, W / 2, C), rounded up"""
        padded = F.pad(tokens.movedim(-1, 1), (0, tokens.shape[2] % 2, 0, tokens.shape[1] % 2))
        return self.reduction(self.norm(torch.pixel_unshuffle(padded, 2).movedim(1, -1)))
