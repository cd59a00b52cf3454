"""Mamba's mixer on a grid. With one direction, its parameters are mamba-ssm's, name for name."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.settings.scan_orders import Direction
from fedaim.ssm_kernels import selective_scan_fn
from fedaim.ssm_kernels.convolution import convolve

SMALLEST_STEP, LARGEST_STEP = 1e-3, 1e-1


class Mixer(nn.Module):
    """One scan for each direction: summed over all channels or, with `split`, side by side over a part each."""

    def __init__(
        self, width: int, directions: Sequence[Direction], split: bool, states: int, expand: int, conv: int
    ) -> None:
        super().__init__()
        inner, scans = expand * width, len(directions)
        if split and inner % scans:
            raise ValueError(f"{inner} inner channels cannot be split among {scans} heads.")
        self.directions, self.split = list(directions), split
        self.sizes = [math.ceil(width / 16), states, states]  # of the step's low-rank form, B and C
        rows = inner if split else scans * inner
        self.in_proj = nn.Linear(width, 2 * inner, bias=False)
        self.conv1d = nn.Conv1d(inner, inner, conv, groups=inner)
        self.x_proj = nn.Linear(inner, scans * sum(self.sizes), bias=False)
        self.dt_proj = nn.Linear(self.sizes[0], rows)
        self.A_log = nn.Parameter(torch.arange(1.0, states + 1).log().repeat(rows, 1))
        self.D = nn.Parameter(torch.ones(rows))
        self.out_proj = nn.Linear(inner, width, bias=False)
        with torch.no_grad():  # softplus of the bias is log-uniform between the two steps
            self.dt_proj.bias.uniform_(math.log(SMALLEST_STEP), math.log(LARGEST_STEP)).exp_().expm1_().log_()

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, *grid, width) > the same"""
        grid, scans = tokens.shape[1:-1], len(self.directions)
        # Two products, since the gradients of one's halves would have to be copied together.
        x, z = (F.linear(tokens.flatten(1, -2), half) for half in self.in_proj.weight.chunk(2))  # (B, length, inner)
        x = convolve(x, self.conv1d.weight[:, 0], cast(Tensor, self.conv1d.bias), grid, *self.directions[0])
        xs, zs = (t.chunk(scans, dim=-1) if self.split else [t] * scans for t in (x, z))
        shared_out = (self.dt_proj.weight, self.dt_proj.bias, -self.A_log.float().exp(), self.D)
        parameters = zip(*(parameter.chunk(scans) for parameter in shared_out), strict=True)
        outputs = []
        for (axis, reverse), u, gate, selection, (to_step, bias, A, D) in zip(
            self.directions, xs, zs, self.x_proj(x).chunk(scans, dim=-1), parameters, strict=True
        ):
            low_rank, B, C = selection.split(self.sizes, dim=-1)
            delta = F.linear(low_rank, to_step)
            y = selective_scan_fn(
                u.mT, delta.mT, A, B.mT, C.mT, D, gate.mT, bias, True, grid=grid, axis=axis, reverse=reverse
            )
            outputs.append(cast(Tensor, y).mT)
        joined = torch.cat(outputs, dim=-1) if self.split else sum(outputs[1:], outputs[0])
        return self.out_proj(joined).view(tokens.shape)
