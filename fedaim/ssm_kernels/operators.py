"""The fast back ends as PyTorch operators, so that autograd, autocast and torch.compile see through them."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from fedaim.ssm_kernels.arguments import Gradients, Inputs
from fedaim.ssm_kernels.order import cached_scan_order

# Each has forward, backward, convolve, convolve_backward, and blocks: the steps of a chunk and the channels of a tile.
BACK_ENDS = {"cpu": "fedaim.ssm_kernels.cpu.launch", "cuda": "fedaim.ssm_kernels.triton_scan.launch"}


def back_end_for(u: Tensor) -> Any:
    return import_module(BACK_ENDS[u.device.type])


def _like(tensor: Tensor) -> Tensor:
    """Channels stay last in memory if they were."""
    batch, channels, length = tensor.shape
    if tensor.stride(1) == 1:
        return tensor.new_empty(batch, length, channels).mT
    return tensor.new_empty(batch, channels, length)


def _inputs(tensors: Sequence[Any], softplus: bool, grid: Sequence[int], axis: int, reverse: bool) -> Inputs:
    u, delta, A, B, C, D, z, bias = tensors
    A = A.float().contiguous()
    D, bias = (A.new_zeros(len(A)) if vector is None else vector.float().contiguous() for vector in (D, bias))
    order = cached_scan_order(tuple(grid), axis, reverse, u.device)
    return Inputs(u, delta, z, B, C, A, D, bias, softplus, order, not reverse and axis in (-1, len(grid) - 1))


def _outputs(u: Tensor, A: Tensor, needs_backward: bool) -> tuple[Tensor, Tensor, Tensor]:
    chunk, _ = back_end_for(u).blocks(u.shape[0], *A.shape)
    chunks = (u.shape[2] + chunk - 1) // chunk if needs_backward else 0
    last = u.new_empty(u.shape[0], *A.shape, dtype=torch.float32)
    return _like(u), last, last.new_empty(u.shape[0], chunks, A.shape[1], A.shape[0])


@torch.library.custom_op("fedaim::selective_scan", mutates_args=())
def scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    softplus: bool,
    grid: Sequence[int],
    axis: int,
    reverse: bool,
    needs_backward: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the last state, and the state at the start of each chunk, to recompute the rest from."""
    outputs = _outputs(u, A, needs_backward)
    back_end_for(u).forward(_inputs((u, delta, A, B, C, D, z, delta_bias), softplus, grid, axis, reverse), *outputs)
    return outputs


@scan.register_fake
def _(u: Tensor, delta: Tensor, A: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _outputs(u, A, others[-1])


@torch.library.custom_op("fedaim::selective_scan_backward", mutates_args=())
def scan_backward(
    tensors: Sequence[Tensor | None],
    starts: Tensor,
    grad_y: Tensor,
    grad_last: Tensor,
    softplus: bool,
    grid: Sequence[int],
    axis: int,
    reverse: bool,
) -> list[Tensor]:
    """A gradient for each of the eight `tensors` that is not None."""
    x = _inputs(tensors, softplus, grid, axis, reverse)
    back_end = back_end_for(x.u)
    (batch, groups, state, length), channels = x.B.shape, len(x.A)
    tiles = -(-channels // groups // back_end.blocks(batch, channels, state)[1])
    dB, dC = (x.A.new_empty(batch, groups * tiles, state, length) for _ in range(2))
    dD, dbias = (x.A.new_empty(batch, channels) for _ in range(2))
    dz = None if x.z is None else _like(x.z)
    d = Gradients(_like(x.u), _like(x.delta), dz, dB, dC, x.A.new_empty(batch, channels, state), dD, dbias)
    back_end.backward(x, starts, grad_y, grad_last.contiguous(), d)
    dB, dC = (parts.unflatten(1, (groups, tiles)).sum(2) for parts in (dB, dC))
    gradients = d.u, d.delta, d.A.sum(0), dB, dC, dD.sum(0), dz, dbias.sum(0)
    return [g.to(t.dtype) for g, t in zip(gradients, tensors, strict=True) if g is not None and t is not None]


@scan_backward.register_fake
def _(tensors: Sequence[Tensor | None], *others: Any) -> list[Tensor]:
    sequences = (0, 1, 6)  # u, delta and z
    return [_like(t) if i in sequences else t.new_empty(t.shape) for i, t in enumerate(tensors) if t is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    if not inputs[12]:
        raise ValueError("Gradients of fedaim::selective_scan need needs_backward=True.")
    ctx.save_for_backward(*inputs[:8], output[2])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[8:12]


def _backward(ctx: Any, grad_y: Tensor | None, grad_last: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    *tensors, starts = ctx.saved_tensors
    u, A = tensors[0], tensors[2]
    grad_y = u.new_zeros(()).expand_as(u) if grad_y is None else grad_y
    grad_last = starts.new_zeros(len(u), *A.shape) if grad_last is None else grad_last
    gradients = iter(scan_backward(tensors, starts, grad_y, grad_last, *ctx.options))
    return *(None if tensor is None else next(gradients) for tensor in tensors), *[None] * 5


scan.register_autograd(_backward, setup_context=_save)
