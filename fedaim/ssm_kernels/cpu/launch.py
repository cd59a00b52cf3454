"""Describes tensors to the CPU kernels by address and strides, so that none is copied."""

import threading
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedaim.ssm_kernels.arguments import Gradients, Inputs
from fedaim.ssm_kernels.cpu import convolution, kernels, simd
from fedaim.ssm_kernels.cpu.pages import ask_for_huge_pages, keep_freed_memory

_KINDS = {torch.float32: simd.FLOAT32, torch.bfloat16: simd.BFLOAT16, torch.float16: simd.FLOAT16}
_one_at_a_time = threading.Lock()  # Numba's fallback thread pool aborts on concurrent use


def blocks(batch: int, channels: int, states: int) -> tuple[int, int]:
    return kernels.CHUNK, kernels.TILE


def forward(x: Inputs, y: Tensor, last: Tensor, starts: Tensor) -> None:
    ask_for_huge_pages(y, starts)
    _run(x, y, starts, last, [None] * 8, is_backward=False)


def backward(x: Inputs, starts: Tensor, grad_y: Tensor, grad_last: Tensor, d: Gradients) -> None:
    ask_for_huge_pages(d.u, d.delta, d.z, d.B, d.C)
    gradients = [d.u, d.delta, d.z, d.B, d.C, d.A.mT, d.D, d.delta_bias]
    _run(x, grad_y, starts, grad_last, gradients, is_backward=True)


def _describe(tensor: Tensor | None) -> tuple[int, ...]:
    """The last two strides are those of lanes and steps; any before them, the sample's and then the group's."""
    if tensor is None or not tensor.numel():
        return (0,) * 6
    strides = tensor.stride()
    return tensor.data_ptr(), _KINDS[tensor.dtype], *(*strides[:-2], 0, 0)[:2], *strides[-2:]


def _run(x: Inputs, y: Tensor, starts: Tensor, last: Tensor, gradients: list[Tensor | None], is_backward: bool) -> None:
    by_channel = starts.view(*starts.shape[:2], *x.A.shape)  # only these kernels read it
    small = [x.B, x.C, x.A.T, x.D[None], x.delta_bias[None], by_channel.mT, last.mT]
    tensors = [x.u, x.delta, x.z, y, *gradients[:3], *small, *gradients[3:]]
    sizes = (*x.u.shape[:2], *x.B.shape[1:3])
    arguments = sizes, x.order.numpy(), np.arange(sizes[1]), x.softplus, is_backward
    _launch(kernels.run_tasks, tensors, arguments, kernels.scratch_bytes(sizes[3]))


def convolve(x: Tensor, weights: Tensor, order: Tensor) -> Tensor:
    padded, weights = _in_whole_vectors(x), _in_whole_vectors(weights)
    y = padded.new_empty(padded.shape)
    _run_convolution([padded, y, None, weights, None], order, is_backward=False)
    return y[..., : x.shape[-1]].contiguous()


def convolve_backward(x: Tensor, weights: Tensor, order: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    padded, weights, grad = map(_in_whole_vectors, (x, weights, grad))
    dx, sums = (
        padded.new_empty(padded.shape),
        weights.new_zeros(len(x) * -(-len(order) // convolution.SPAN), *weights.shape),
    )
    _run_convolution([padded, grad, dx, weights, sums], order, is_backward=True)
    return dx[..., : x.shape[-1]].contiguous(), sums.sum(0)[:, : x.shape[-1]].contiguous()


def _in_whole_vectors(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % convolution.STRIDE
    return F.pad(tensor, (0, missing)).contiguous() if missing or tensor.stride(-1) != 1 else tensor


def _run_convolution(tensors: list[Any], order: Tensor, is_backward: bool) -> None:
    ask_for_huge_pages(tensors[convolution.DX if is_backward else convolution.Y])
    rows, channels = tensors[convolution.WEIGHTS].shape
    arguments = (len(tensors[convolution.X]), channels, rows - 1), order.numpy(), is_backward
    _launch(convolution.run_tasks, tensors, arguments, 4 * rows * channels)


def _launch(kernel: Any, tensors: Sequence[Tensor | None], arguments: tuple[Any, ...], scratch_bytes: int) -> None:
    keep_freed_memory()
    table = np.array([_describe(tensor) for tensor in tensors], dtype=np.int64)
    threads = torch.get_num_threads()
    workers = min(threads, numba.config.NUMBA_NUM_THREADS)
    # Torch aligns each to a cache line.
    memory = [torch.zeros(scratch_bytes, dtype=torch.uint8, device="cpu") for _ in range(workers)]
    with _one_at_a_time:
        numba.set_num_threads(workers)
        kernel(table, *arguments, np.array([buffer.data_ptr() for buffer in memory], dtype=np.int64))
    if torch.get_num_threads() != threads:  # Numba's first launch resets the OpenMP pool that both use
        torch.set_num_threads(threads)
