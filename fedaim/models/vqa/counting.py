"""Counting objects from overlapping boxes (Zhang, Hare and Prügel-Bennett, ICLR 2018)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.features.regions import overlap_ratios

MOST = 10  # objects that are counted
PIECES = 16


class Rising(nn.Module):
    """A learned piecewise-linear function that rises from (0, 0) to (1, 1). It starts as the identity."""

    def __init__(self) -> None:
        super().__init__()
        self.slopes = nn.Parameter(torch.ones(PIECES))

    def forward(self, x: Tensor) -> Tensor:
        covered = (PIECES * x[..., None] - torch.arange(PIECES, device=x.device)).clamp(0, 1)
        return covered @ F.normalize(self.slopes.abs(), p=1, dim=0)


class Counter(nn.Module):
    """Attended boxes are a complete graph, whose edges number the count squared once duplicates are merged."""

    def __init__(self) -> None:
        super().__init__()
        self.attention, self.distance, self.likeness = Rising(), Rising(), Rising()
        self.alike_attention, self.alike_distance = Rising(), Rising()
        self.sure_attention, self.sure_distance, self.sureness = Rising(), Rising(), Rising()

    def forward(self, relevance: Tensor, boxes: Tensor) -> Tensor:
        """relevance (..., regions) as logits, boxes (..., regions, 4) > (..., MOST + 1), a soft one-hot count"""
        with torch.autocast(relevance.device.type, enabled=False):
            logits, best = relevance.float().topk(MOST)
            weights, boxes = logits.sigmoid(), boxes.take_along_dim(best[..., None], dim=-2)
            pairs, apart = weights[..., None] * weights[..., None, :], 1 - overlap_ratios(boxes, boxes)
            # Two boxes show one object if they have the same weight and the same edges to all others.
            edges = self.alike_attention(pairs) * self.alike_distance(apart)
            same_edges = self.likeness(1 - (edges[..., None, :, :] - edges[..., None, :]).abs()).prod(-1)
            same_weight = self.likeness(1 - (weights[..., None] - weights[..., None, :]).abs())
            shares = 1 / (same_edges * same_weight).sum(-1)
            between = self.attention(pairs) * self.distance(apart) * shares[..., None] * shares[..., None, :]
            loops = self.attention(weights**2) * shares
            count = (between.sum((-2, -1)) + loops.sum(-1) + 1e-12).sqrt()
            soft_count = (1 - (count[..., None] - torch.arange(MOST + 1, device=count.device)).abs()).clamp(min=0)
            sure = (self.sure_attention(weights) - 0.5).abs().mean(-1)
            sure = sure + (self.sure_distance(apart) - 0.5).abs().mean((-2, -1))
            return soft_count * self.sureness(sure)[..., None]
