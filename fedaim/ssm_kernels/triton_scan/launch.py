"""Chooses block sizes and starts the Triton kernels. The sizes are fixed, as autotuning would change bits."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from fedaim.ssm_kernels.arguments import Gradients, Inputs
from fedaim.ssm_kernels.triton_scan.kernels import backward_kernel, forward_kernel

CHUNK = 32
STATE_BLOCK = 128  # states x channels in one program
WARPS = 8


def channel_tile(channels: int, states: int) -> int:
    return min(next_power_of_2(channels), max(1, STATE_BLOCK // next_power_of_2(states)))


def forward(x: Inputs, y: Tensor, last: Tensor, starts: Tensor) -> None:
    keeps = bool(starts.numel())
    _launch(forward_kernel, x, [y], [starts if keeps else last, last], KEEP_STARTS=keeps)


def backward(x: Inputs, starts: Tensor, grad_y: Tensor, grad_last: Tensor, d: Gradients) -> None:
    strided = [grad_y, d.u, d.delta, d.z, d.B, d.C]
    _launch(backward_kernel, x, strided, [starts, grad_last, d.A, d.D, d.delta_bias])


def _launch(kernel: Any, x: Inputs, strided: list[Tensor | None], contiguous: list[Tensor], **flags: bool) -> None:
    (batch, groups, states, length), channels = x.B.shape, len(x.A)
    tile = channel_tile(channels // groups, states)
    # An absent gate is never read; u stands in for its pointer.
    tensors = [x.u if tensor is None else tensor for tensor in (x.u, x.delta, x.z, x.B, x.C, *strided)]
    with torch.cuda.device_of(x.u):
        kernel[(batch * groups * cdiv(channels // groups, tile),)](
            *(argument for tensor in tensors for argument in (tensor, tensor.stride())),
            *(x.A, x.D, x.delta_bias, x.order, *contiguous, channels, groups, states, length),
            SOFTPLUS=x.softplus,
            GATED=x.z is not None,
            IN_ORDER=x.in_order,
            CHUNK=min(CHUNK, max(2, next_power_of_2(length))),
            STATES=next_power_of_2(states),
            TILE=tile,
            num_warps=WARPS,
            **flags,
        )
