"""The fused forward and backward kernels.

A task is one sample and up to TILE channels. It walks the sequence in chunks; within a chunk it takes eight
channels at a time, and for each state index runs the recurrence in a register. Tasks share nothing and do
not depend on the number of threads, so every run gives the same bits.
"""

from typing import Any

import numpy as np
from numba import njit, prange

from fedaim.ssm_kernels.cpu.maths import LOG2_E, exp2, inlined, sigmoid, softplus
from fedaim.ssm_kernels.cpu.simd import FLOAT32, LANES, fma, load_one, splat
from fedaim.ssm_kernels.cpu.tiles import (
    VECTOR_BYTES,
    clear,
    compiled,
    gather,
    get,
    lane_sums,
    put,
    scatter,
    view,
)

CHUNK, TILE = 64, 64
VECTORS = TILE // LANES
# Rows of the table of tensors. Each is (address, kind, four strides); an absent tensor has address 0.
U, DELTA, Z, B, C, A, D, BIAS, STARTS, Y, LAST, DU, DDELTA, DZ, DB, DC, DA, DD, DBIAS = range(19)
ROW = (CHUNK + 1) * VECTOR_BYTES  # one spare vector, so that rows do not share cache sets


@inlined
def _locate(task: int, sizes: Any) -> tuple[int, int, int, int, int]:
    """A task's sample, group, tile among all groups, first channel and number of channels."""
    _, channels, groups, _ = sizes
    per_group = channels // groups
    tiles = -(-per_group // TILE)
    sample, tile = divmod(task, groups * tiles)
    group, start = tile // tiles, tile % tiles * TILE
    return sample, group, tile, group * per_group + start, min(TILE, per_group - start)


@inlined
def _aligned(memory: Any) -> Any:
    return (np.int64(memory.ctypes.data) + 63) // 64 * 64


@compiled
def _per_channel(tensor: Any, sample: int, first: int, count: int, indices: Any, buffer: int, out: bool) -> None:
    """Copy between (.., channels, k) and a buffer of VECTORS x k vectors."""
    for start in range(0, count, LANES):
        source, lanes = view(tensor, sample, 0, first + start), min(LANES, count - start)
        place = buffer + start // LANES * len(indices) * VECTOR_BYTES
        if out:
            scatter(source, lanes, indices, place)
        else:
            gather(source, lanes, indices, place)


@compiled
def _gather_states(tensor: Any, sample: int, group: int, states: int, positions: Any, buffer: int) -> None:
    """B or C: a row of the buffer for every eight states."""
    for n in range(0, states, LANES):
        gather(view(tensor, sample, group, n), min(LANES, states - n), positions, buffer + n // LANES * ROW)


@inlined
def _of_state(buffer: int, n: int) -> int:
    """Where state n starts in what `_gather_states` filled."""
    return buffer + n // LANES * ROW + n % LANES * 4


@inlined
def _step_size(raw: Any, use_softplus: bool) -> Any:
    return softplus(raw) if use_softplus else raw


@compiled
def _forward_task(task: int, x: Any, sizes: Any, order: Any, use_softplus: bool, memory: Any) -> None:
    sample, group, _, first, count = _locate(task, sizes)
    states = sizes[3]
    indices, matrix_rows = np.arange(states), -(-states // LANES)
    u = _aligned(memory)
    dt, z, y, drive, Bs = u + ROW, u + 2 * ROW, u + 3 * ROW, u + 4 * ROW, u + 5 * ROW
    Cs = Bs + matrix_rows * ROW
    skip = Cs + matrix_rows * ROW
    bias = skip + VECTORS * VECTOR_BYTES
    rates = bias + VECTORS * VECTOR_BYTES
    state = rates + VECTORS * states * VECTOR_BYTES
    _per_channel(x[A], 0, first, count, indices, rates, False)
    _per_channel(x[D], 0, first, count, indices[:1], skip, False)
    _per_channel(x[BIAS], 0, first, count, indices[:1], bias, False)
    clear(state, VECTORS * states)
    for begin in range(0, len(order), CHUNK):
        positions = order[begin : begin + CHUNK]
        steps = len(positions)
        _gather_states(x[B], sample, group, states, positions, Bs)
        _gather_states(x[C], sample, group, states, positions, Cs)
        for v in range(-(-count // LANES)):
            channel, lanes = first + v * LANES, min(LANES, count - v * LANES)
            if x[STARTS, 0]:
                target = view(x[STARTS], sample, begin // CHUNK, channel)
                scatter(target, lanes, indices, state + v * states * VECTOR_BYTES)
            gather(view(x[U], sample, 0, channel), lanes, positions, u)
            gather(view(x[DELTA], sample, 0, channel), lanes, positions, dt)
            for t in range(steps):
                step = _step_size(get(dt, t) + get(bias, v), use_softplus)
                put(dt, t, step)
                put(drive, t, step * get(u, t))
                put(y, t, get(skip, v) * get(u, t))
            for n in range(states):
                rate, h = get(rates, v * states + n) * LOG2_E, get(state, v * states + n)
                b, c = _of_state(Bs, n), _of_state(Cs, n)
                for t in range(steps):
                    h = fma(exp2(get(dt, t) * rate), h, get(drive, t) * load_one(b, FLOAT32, t * LANES))
                    put(y, t, fma(h, load_one(c, FLOAT32, t * LANES), get(y, t)))
                put(state, v * states + n, h)
            if x[Z, 0]:
                gather(view(x[Z], sample, 0, channel), lanes, positions, z)
                for t in range(steps):
                    put(y, t, get(y, t) * get(z, t) * sigmoid(get(z, t)))
            scatter(view(x[Y], sample, 0, channel), lanes, positions, y)
    _per_channel(x[LAST], sample, first, count, indices, state, True)


@compiled
def _backward_task(task: int, x: Any, sizes: Any, order: Any, use_softplus: bool, memory: Any) -> None:
    """Rows Y and LAST hold the gradients of the output and of the last state."""
    sample, group, tile, first, count = _locate(task, sizes)
    states = sizes[3]
    indices, matrix_rows = np.arange(states), -(-states // LANES)
    u = _aligned(memory)
    raw, dt, z, y, drive = u + ROW, u + 2 * ROW, u + 3 * ROW, u + 4 * ROW, u + 5 * ROW
    dy, d_dt, d_drive, decay, kept, Bs = u + 6 * ROW, u + 7 * ROW, u + 8 * ROW, u + 9 * ROW, u + 10 * ROW, u + 11 * ROW
    Cs = Bs + matrix_rows * ROW
    dBs = Cs + matrix_rows * ROW  # a row for each state, still to be summed over its lanes
    dCs = dBs + matrix_rows * LANES * ROW
    skip = dCs + matrix_rows * LANES * ROW
    small, large = VECTORS * VECTOR_BYTES, VECTORS * states * VECTOR_BYTES
    bias, d_skip, d_bias, rates = skip + small, skip + 2 * small, skip + 3 * small, skip + 4 * small
    d_rates, d_state, start = rates + large, rates + 2 * large, rates + 3 * large
    _per_channel(x[A], 0, first, count, indices, rates, False)
    _per_channel(x[D], 0, first, count, indices[:1], skip, False)
    _per_channel(x[BIAS], 0, first, count, indices[:1], bias, False)
    _per_channel(x[LAST], sample, first, count, indices, d_state, False)
    clear(d_skip, 2 * VECTORS)
    clear(d_rates, VECTORS * states)
    for begin in range((len(order) - 1) // CHUNK * CHUNK, -1, -CHUNK):
        positions = order[begin : begin + CHUNK]
        steps = len(positions)
        _gather_states(x[B], sample, group, states, positions, Bs)
        _gather_states(x[C], sample, group, states, positions, Cs)
        for n in range(2 * matrix_rows * LANES):
            clear(dBs + n * ROW, steps)
        for v in range(-(-count // LANES)):
            channel, lanes = first + v * LANES, min(LANES, count - v * LANES)
            gather(view(x[STARTS], sample, begin // CHUNK, channel), lanes, indices, start)
            gather(view(x[U], sample, 0, channel), lanes, positions, u)
            gather(view(x[DELTA], sample, 0, channel), lanes, positions, raw)
            gather(view(x[Y], sample, 0, channel), lanes, positions, dy)
            if x[Z, 0]:
                gather(view(x[Z], sample, 0, channel), lanes, positions, z)
                for t in range(steps):  # z's buffer now holds what y is multiplied by for its gradient
                    gate, opened = get(z, t), sigmoid(get(z, t))
                    put(z, t, get(dy, t) * opened * fma(gate, 1.0 - opened, 1.0))
                    put(dy, t, get(dy, t) * gate * opened)
            for t in range(steps):
                put(raw, t, get(raw, t) + get(bias, v))
                put(dt, t, _step_size(get(raw, t), use_softplus))
                put(drive, t, get(dt, t) * get(u, t))
                put(y, t, get(skip, v) * get(u, t))
            clear(d_dt, steps)
            clear(d_drive, steps)
            for n in range(states):
                i, b, c, db, dc = v * states + n, _of_state(Bs, n), _of_state(Cs, n), dBs + n * ROW, dCs + n * ROW
                rate, h = get(rates, i), get(start, n)
                rate2 = rate * LOG2_E
                for t in range(steps):  # the chunk again, keeping each decay and what it left of the state
                    a = exp2(get(dt, t) * rate2)
                    put(decay, t, a)
                    put(kept, t, a * h)
                    h = fma(a, h, get(drive, t) * load_one(b, FLOAT32, t * LANES))
                    put(y, t, fma(h, load_one(c, FLOAT32, t * LANES), get(y, t)))
                    put(dc, t, fma(h, get(dy, t), get(dc, t)))
                g, a, d_rate = get(d_state, i), splat(1.0), splat(0.0)
                for t in range(steps - 1, -1, -1):
                    g = fma(g, a, get(dy, t) * load_one(c, FLOAT32, t * LANES))
                    a, d_exponent = get(decay, t), g * get(kept, t)
                    d_rate = fma(d_exponent, get(dt, t), d_rate)
                    put(d_dt, t, fma(d_exponent, rate, get(d_dt, t)))
                    put(d_drive, t, fma(g, load_one(b, FLOAT32, t * LANES), get(d_drive, t)))
                    put(db, t, fma(g, get(drive, t), get(db, t)))
                put(d_state, i, g * a)
                put(d_rates, i, get(d_rates, i) + d_rate)
            skip_sum, bias_sum = splat(0.0), splat(0.0)
            for t in range(steps):
                d_raw = fma(get(d_drive, t), get(u, t), get(d_dt, t))
                if use_softplus:
                    d_raw = d_raw * sigmoid(get(raw, t))
                skip_sum, bias_sum = fma(get(dy, t), get(u, t), skip_sum), bias_sum + d_raw
                put(raw, t, d_raw)
                put(u, t, fma(get(d_drive, t), get(dt, t), get(dy, t) * get(skip, v)))
            put(d_skip, v, get(d_skip, v) + skip_sum)
            put(d_bias, v, get(d_bias, v) + bias_sum)
            scatter(view(x[DU], sample, 0, channel), lanes, positions, u)
            scatter(view(x[DDELTA], sample, 0, channel), lanes, positions, raw)
            if x[Z, 0]:
                for t in range(steps):
                    put(z, t, get(z, t) * get(y, t))
                scatter(view(x[DZ], sample, 0, channel), lanes, positions, z)
        for tensor, rows in ((DB, dBs), (DC, dCs)):
            for n in range(0, states, LANES):
                for t in range(steps):
                    put(y, t, lane_sums(rows + n * ROW, t, CHUNK + 1))
                scatter(view(x[tensor], sample, tile, n), min(LANES, states - n), positions, y)
    _per_channel(x[DA], sample, first, count, indices, d_rates, True)
    _per_channel(x[DD], sample, first, count, indices[:1], d_skip, True)
    _per_channel(x[DBIAS], sample, first, count, indices[:1], d_bias, True)


def scratch_bytes(states: int) -> int:
    """Enough for either task's buffers, with room to align them."""
    rows = 12 + 2 * (LANES + 1) * -(-states // LANES)
    return rows * ROW + 4 * VECTORS * (1 + states) * VECTOR_BYTES


@njit(parallel=True, cache=True, nogil=True)
def run_tasks(x: Any, sizes: Any, order: Any, use_softplus: bool, is_backward: bool, scratch: Any) -> None:
    """`scratch` has a row for each worker."""
    tasks = sizes[0] * sizes[2] * -(-sizes[1] // sizes[2] // TILE)
    for worker in prange(len(scratch)):
        for task in range(np.int64(worker), tasks, len(scratch)):
            if is_backward:
                _backward_task(task, x, sizes, order, use_softplus, scratch[worker])
            else:
                _forward_task(task, x, sizes, order, use_softplus, scratch[worker])
