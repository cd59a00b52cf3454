"""Chooses block sizes and starts the Triton kernels. The sizes follow from the shape, so bits repeat."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from fedaim.ssm_kernels.arguments import Gradients, Inputs
from fedaim.ssm_kernels.triton_scan import convolution
from fedaim.ssm_kernels.triton_scan.kernels import backward_kernel, forward_kernel

# Steps, states x channels, and warps of one program; chosen from a sweep on an H200. Short chunks do the
# least arithmetic, but only long ones keep the GPU busy when there are few sequences.
MANY_SEQUENCES, FEW_SEQUENCES = (8, 128, 1), (32, 64, 4)
ENOUGH_STATES = 40_000  # batch x channels x states, from which sequences count as many


def _sizes(batch: int, channels: int, states: int) -> tuple[int, int, int]:
    chunk, block, warps = MANY_SEQUENCES if batch * channels * states >= ENOUGH_STATES else FEW_SEQUENCES
    return chunk, max(1, block // next_power_of_2(states)), warps


def blocks(batch: int, channels: int, states: int) -> tuple[int, int]:
    return _sizes(batch, channels, states)[:2]


def forward(x: Inputs, y: Tensor, last: Tensor, starts: Tensor) -> None:
    keeps = bool(starts.numel())
    _launch(forward_kernel, x, [y], [starts if keeps else last, last], KEEP_STARTS=keeps)


def backward(x: Inputs, starts: Tensor, grad_y: Tensor, grad_last: Tensor, d: Gradients) -> None:
    strided = [grad_y, d.u, d.delta, d.z, d.B, d.C]
    _launch(backward_kernel, x, strided, [starts, grad_last, d.A, d.D, d.delta_bias])


def _launch(kernel: Any, x: Inputs, strided: list[Tensor | None], contiguous: list[Tensor], **flags: bool) -> None:
    (batch, groups, states, length), channels = x.B.shape, len(x.A)
    chunk, tile, warps = _sizes(batch, channels, states)
    # An absent gate is never read; u stands in for its pointer.
    tensors = [x.u if tensor is None else tensor for tensor in (x.u, x.delta, x.z, x.B, x.C, *strided)]
    with torch.cuda.device_of(x.u):
        kernel[(batch * groups * cdiv(channels // groups, tile),)](
            *(argument for tensor in tensors for argument in (tensor, tensor.stride())),
            *(x.A, x.D, x.delta_bias, x.order, *contiguous, channels, groups, states, length),
            SOFTPLUS=x.softplus,
            GATED=x.z is not None,
            IN_ORDER=x.in_order,
            CHUNK=chunk,
            STATES=next_power_of_2(states),
            TILE=tile,
            num_warps=warps,
            **flags,
        )


def convolve(x: Tensor, weights: Tensor, order: Tensor) -> Tensor:
    y = x.new_empty(x.shape)
    _launch_convolution(convolution.forward_kernel, [x, y], [weights], order)
    return y


def convolve_backward(x: Tensor, weights: Tensor, order: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    dx, sums = x.new_empty(x.shape), weights.new_empty(len(x) * cdiv(len(order), convolution.STEPS), *weights.shape)
    _launch_convolution(convolution.backward_kernel, [x, grad, dx], [weights, sums], order)
    return dx, sums.sum(0)


def _launch_convolution(kernel: Any, sequences: list[Tensor], weights: list[Tensor], order: Tensor) -> None:
    batch, length, channels = sequences[0].shape
    programs = batch * cdiv(length, convolution.STEPS), cdiv(channels, convolution.TILE)
    strided = [item for tensor in sequences for item in (tensor, tensor.stride())]
    sizes = len(weights[0]) - 1, convolution.STEPS, convolution.TILE
    with torch.cuda.device_of(sequences[0]):
        kernel[programs](*strided, *weights, order, length, channels, *sizes)
