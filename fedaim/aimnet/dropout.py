"""Dropout that draws four masks from one random number. On a CPU, drawing is most of dropout's cost."""

import torch
from torch import Tensor, nn

_LEVELS = 2**16


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu):
            return super().forward(x)
        numbers = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        dropped = min(round(self.p * _LEVELS), _LEVELS - 1)
        draws = numbers.view(torch.int16)[: x.numel()].view(x.shape).float()
        return x * draws.ge_(dropped - _LEVELS // 2).mul_(_LEVELS / (_LEVELS - dropped)).to(x.dtype)


def heavy_dropout(share: float) -> Dropout:
    """As strong as three of `share` in a row."""
    return Dropout(1 - (1 - share) ** 3)
