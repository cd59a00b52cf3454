"""The causal convolution and its SiLU in one pass each way, for rows whose channels are neighbours in memory.

A task is one sample's SPAN steps. It sums its own gradients of the weights, so no result depends on the threads.
"""

from typing import Any

import numpy as np
from numba import njit, prange

from fedaim.ssm_kernels.cpu.maths import inlined, sigmoid
from fedaim.ssm_kernels.cpu.simd import LANES, WIDE, fma, load_wide, store
from fedaim.ssm_kernels.cpu.tiles import compiled, get_wide, item_bytes, put

SPAN = 256
STRIDE = WIDE * LANES  # the number of channels must be a multiple of this
# Rows of the table of tensors, as in `kernels`. WEIGHTS has the taps, the oldest first, and then the bias.
X, Y, DX, WEIGHTS, D_WEIGHTS = range(5)


@inlined
def _row(x: Any, tensor: int, sample: int, position: int) -> int:
    return x[tensor, 0] + (sample * x[tensor, 2] + position * x[tensor, 4]) * item_bytes(x[tensor, 1])


@inlined
def _convolved(x: Any, sample: int, t: int, order: Any, channels: int, taps: int, sums: int) -> None:
    weights, kind, vectors = x[WEIGHTS, 0], x[X, 1], channels // LANES
    for i in range(0, vectors, WIDE):
        put(sums, i, get_wide(weights, taps * vectors + i))
    for tap in range(max(0, taps - 1 - t), taps):
        source = _row(x, X, sample, order[t - taps + 1 + tap])
        for i in range(0, vectors, WIDE):
            put(
                sums,
                i,
                fma(load_wide(source, kind, i * LANES), get_wide(weights, tap * vectors + i), get_wide(sums, i)),
            )


@compiled
def _forward_task(x: Any, sample: int, begin: int, order: Any, channels: int, taps: int, m: int) -> None:
    for t in range(begin, min(begin + SPAN, len(order))):
        _convolved(x, sample, t, order, channels, taps, m)
        target, kind = _row(x, Y, sample, order[t]), x[Y, 1]
        for i in range(0, channels // LANES, WIDE):
            store(target, kind, i * LANES, get_wide(m, i) * sigmoid(get_wide(m, i)))


@compiled
def _backward_task(x: Any, sample: int, begin: int, order: Any, channels: int, taps: int, m: int, sums: int) -> None:
    """Y holds the output's gradient. `m` keeps the gradients before the SiLU of the latest `taps` steps, in a ring."""
    vectors, end, weights = channels // LANES, min(begin + SPAN, len(order)), x[WEIGHTS, 0]
    last = min(end + taps - 1, len(order)) - 1
    for t in range(last, begin - 1, -1):
        own, total = m + t % taps * channels * 4, m + taps * channels * 4
        _convolved(x, sample, t, order, channels, taps, own)
        given, kind = _row(x, Y, sample, order[t]), x[Y, 1]
        for i in range(0, vectors, WIDE):
            before, opened = get_wide(own, i), sigmoid(get_wide(own, i))
            gradient = load_wide(given, kind, i * LANES) * opened * fma(before, 1.0 - opened, 1.0)
            put(own, i, gradient)
            put(total, i, gradient * get_wide(weights, (taps - 1) * vectors + i))
        if t >= end:
            continue
        for back in range(1, min(taps, last - t + 1)):
            later, tap = m + (t + back) % taps * channels * 4, (taps - 1 - back) * vectors
            for i in range(0, vectors, WIDE):
                put(total, i, fma(get_wide(later, i), get_wide(weights, tap + i), get_wide(total, i)))
        target, kind = _row(x, DX, sample, order[t]), x[X, 1]
        for i in range(0, vectors, WIDE):
            store(target, kind, i * LANES, get_wide(total, i))
            put(sums, taps * vectors + i, get_wide(sums, taps * vectors + i) + get_wide(own, i))
        for tap in range(max(0, taps - 1 - t), taps):
            source, place = _row(x, X, sample, order[t - taps + 1 + tap]), sums + tap * channels * 4
            for i in range(0, vectors, WIDE):
                put(place, i, fma(load_wide(source, kind, i * LANES), get_wide(own, i), get_wide(place, i)))


@njit(parallel=True, cache=True, nogil=True)
def run_tasks(x: Any, sizes: Any, order: Any, is_backward: bool, scratch: Any) -> None:
    """`scratch` has the address of each worker's memory."""
    batch, channels, taps = sizes
    spans, workers = -(-len(order) // SPAN), len(scratch)
    for worker in prange(workers):
        for task in range(
            np.int64(worker) * batch * spans // workers, (np.int64(worker) + 1) * batch * spans // workers
        ):
            sample, begin = task // spans, task % spans * SPAN
            if is_backward:
                sums = x[D_WEIGHTS, 0] + task * (taps + 1) * channels * 4
                _backward_task(x, sample, begin, order, channels, taps, scratch[worker], sums)
            else:
                _forward_task(x, sample, begin, order, channels, taps, scratch[worker])
