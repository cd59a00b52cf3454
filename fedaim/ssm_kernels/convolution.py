"""Mamba's short causal convolution with its SiLU, in a scan's order and without rearranging the input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedaim.ssm_kernels.interface import has_kernel
from fedaim.ssm_kernels.operators import back_end_for
from fedaim.ssm_kernels.order import cached_scan_order, scan_order


def convolve(x: Tensor, taps: Tensor, bias: Tensor, grid: Sequence[int], axis: int, reverse: bool) -> Tensor:
    """x (batch, length, channels) and taps (channels, size), the oldest first > like x. The rest is as in the scan."""
    weights = torch.cat([taps.T, bias[None]])
    if x.dtype == torch.float64 or not has_kernel(x.device):
        return reference(x, weights, scan_order(tuple(grid), axis, reverse, x.device))
    return fused(x, weights.float(), list(grid), axis, reverse)


def reference(x: Tensor, weights: Tensor, order: Tensor) -> Tensor:
    *taps, total = weights.to(x.dtype)
    padded = F.pad(x[:, order], (0, 0, len(taps) - 1, 0))
    for shift, tap in enumerate(taps):
        total = total.addcmul(padded[:, shift : shift + x.shape[1]], tap)
    return F.silu(total)[:, order.argsort()]


@torch.library.custom_op("fedaim::causal_convolution", mutates_args=())
def fused(x: Tensor, weights: Tensor, grid: Sequence[int], axis: int, reverse: bool) -> Tensor:
    order = cached_scan_order(tuple(grid), axis, reverse, x.device)
    return back_end_for(x).convolve(x, weights.contiguous(), order)


@fused.register_fake
def _(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("fedaim::causal_convolution_backward", mutates_args=())
def fused_backward(
    x: Tensor, weights: Tensor, grad: Tensor, grid: Sequence[int], axis: int, reverse: bool
) -> tuple[Tensor, Tensor]:
    order = cached_scan_order(tuple(grid), axis, reverse, x.device)
    return back_end_for(x).convolve_backward(x, weights.contiguous(), order, grad)


@fused_backward.register_fake
def _(x: Tensor, weights: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weights.new_empty(weights.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *fused_backward(*ctx.saved_tensors, grad, *ctx.options), None, None, None


fused.register_autograd(_backward, setup_context=_save)
