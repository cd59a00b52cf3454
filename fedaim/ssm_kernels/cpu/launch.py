"""Describes tensors to the CPU kernels by address and strides, so that none is copied."""

import ctypes
import mmap
import sys
import threading

import numba
import numpy as np
import torch
from torch import Tensor

from fedaim.ssm_kernels.arguments import Gradients, Inputs
from fedaim.ssm_kernels.cpu import kernels, simd

_KINDS = {torch.float32: simd.FLOAT32, torch.bfloat16: simd.BFLOAT16, torch.float16: simd.FLOAT16}
_HUGE_PAGE = 2**21
_one_at_a_time = threading.Lock()  # Numba's fallback thread pool aborts on concurrent use


def blocks(batch: int, channels: int, states: int) -> tuple[int, int]:
    return kernels.CHUNK, kernels.TILE


def forward(x: Inputs, y: Tensor, last: Tensor, starts: Tensor) -> None:
    _ask_for_huge_pages(y, starts)
    _run(x, starts, [y, last], is_backward=False)


def backward(x: Inputs, starts: Tensor, grad_y: Tensor, grad_last: Tensor, d: Gradients) -> None:
    _ask_for_huge_pages(d.u, d.delta, d.z, d.B, d.C)
    gradients = [d.u, d.delta, d.z, d.B, d.C, d.A, d.D[..., None], d.delta_bias[..., None]]
    _run(x, starts, [grad_y, grad_last, *gradients], is_backward=True)


def _ask_for_huge_pages(*outputs: Tensor | None) -> None:
    """Faulting in a large new output 4 KB at a time takes a third as long as the scan itself."""
    for output in outputs if sys.platform == "linux" else ():
        if output is not None and output.nbytes > 2 * _HUGE_PAGE:
            start = -(-output.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
            size = (output.data_ptr() + output.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def _describe(tensor: Tensor | None) -> tuple[int, ...]:
    """The last two strides are those of lanes and steps; any before them, the sample's and then the group's."""
    if tensor is None or not tensor.numel():
        return (0,) * 6
    strides = tensor.stride()
    return tensor.data_ptr(), _KINDS[tensor.dtype], *(*strides[:-2], 0, 0)[:2], *strides[-2:]


def _run(x: Inputs, starts: Tensor, others: list[Tensor | None], is_backward: bool) -> None:
    tensors = [x.u, x.delta, x.z, x.B, x.C, x.A, x.D[:, None], x.delta_bias[:, None], starts.mT, *others]
    table = np.array([_describe(tensor) for tensor in tensors], dtype=np.int64)
    sizes = (*x.u.shape[:2], *x.B.shape[1:3])
    threads = torch.get_num_threads()
    workers = min(threads, numba.config.NUMBA_NUM_THREADS)
    # Torch aligns each to a cache line.
    memory = [x.A.new_zeros(kernels.scratch_bytes(sizes[3]), dtype=torch.uint8) for _ in range(workers)]
    scratch = np.array([buffer.data_ptr() for buffer in memory], dtype=np.int64)
    with _one_at_a_time:
        numba.set_num_threads(workers)
        kernels.run_tasks(table, sizes, x.order.numpy(), x.softplus, is_backward, scratch)
    if torch.get_num_threads() != threads:  # Numba's first launch resets the OpenMP pool that both use
        torch.set_num_threads(threads)
