"""The fused forward and backward kernels.

A task is one sample and up to TILE channels. It walks the sequence in chunks; within a chunk it takes eight
channels at a time, and runs the recurrence of two states at a time in registers. Tasks share nothing and do
not depend on the number of threads, so every run gives the same bits.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit, prange

from fedaim.ssm_kernels.cpu.maths import (
    LOG2_E,
    SAFE_EXPONENT,
    Vector,
    exp2,
    exp2_of_product,
    inlined,
    sigmoid,
    softplus,
)
from fedaim.ssm_kernels.cpu.simd import FLOAT32, LANES, WIDE, absolute, all_below, fma, if_negative, load_one, splat
from fedaim.ssm_kernels.cpu.tiles import (
    VECTOR_BYTES,
    clear,
    compiled,
    gather,
    get,
    get_wide,
    lane_sums,
    put,
    scatter,
    view,
)

CHUNK, TILE = 64, 64
VECTORS = TILE // LANES
# Rows of the table of tensors. Each is (address, kind, four strides); an absent tensor has address 0.
U, DELTA, Z, B, C, A, D, BIAS, STARTS, Y, LAST, DU, DDELTA, DZ, DB, DC, DA, DD, DBIAS = range(19)
ROW = (CHUNK + 5) * VECTOR_BYTES  # staggered, so that no two rows in use share low address bits

# A worker's scratch memory, as offsets in bytes. First, rows with a vector for each step of a chunk...
X, RAW, DT, DRIVE, GATE, OUT, D_OUT, D_DT, D_DRIVE, DECAY_0, DECAY_1, H_0, H_1 = range(0, 13 * ROW, ROW)
# ...then a vector for each eight channels of the tile...
SKIP, STEP_BIAS, D_SKIP, D_BIAS, BY_STATE = (13 * ROW + i * VECTORS * VECTOR_BYTES for i in range(5))


class ByState(NamedTuple):
    """...and last, what grows with the number of states. That is padded to whole vectors, with zeros."""

    B: int  # a row for each eight states, as is C
    C: int
    dB: int  # a row for each state, still to be summed over its lanes, as is dC
    dC: int
    rates: int  # a vector for each eight channels and each state, as are the next two
    state: int  # its gradient, on the way back
    d_rates: int
    start: int  # a vector for each state
    end: int


@inlined
def _padded(states: int) -> int:
    return -(-states // LANES) * LANES


def _by_state(start: int, padded: int) -> ByState:
    matrix, sums, tile = padded // LANES * ROW, padded * ROW, VECTORS * padded * VECTOR_BYTES
    dB = start + 2 * matrix
    rates = dB + 2 * sums
    last = rates + 3 * tile
    return ByState(start, start + matrix, dB, dB + sums, rates, rates + tile, rates + 2 * tile, last, last + tile)


_locate_by_state = inlined(_by_state)


def scratch_bytes(states: int) -> int:
    return _by_state(BY_STATE, -(-states // LANES) * LANES).end


@inlined
def _locate(task: int, sizes: Any) -> tuple[int, int, int, int, int]:
    """A task's sample, group, tile among all groups, first channel and number of channels."""
    _, channels, groups, _ = sizes
    per_group = channels // groups
    tiles = -(-per_group // TILE)
    sample, tile = divmod(task, groups * tiles)
    group, start = tile // tiles, tile % tiles * TILE
    return sample, group, tile, group * per_group + start, min(TILE, per_group - start)


@compiled
def _per_channel(
    tensor: Any, sample: int, first: int, count: int, indices: Any, buffer: int, slots: int, out: bool
) -> None:
    """Copy between (.., channels, k) and a buffer with `slots` vectors for each eight channels."""
    for start in range(0, count, LANES):
        source, lanes = view(tensor, sample, 0, first + start), min(LANES, count - start)
        place = buffer + start // LANES * slots * VECTOR_BYTES
        if out:
            scatter(source, lanes, indices, place)
        else:
            gather(source, lanes, indices, place)


@compiled
def _start_task(x: Any, first: int, count: int, indices: Any, m: int, s: ByState) -> None:
    slots = _padded(len(indices))
    _per_channel(x[A], 0, first, count, indices, s.rates, slots, False)
    _per_channel(x[D], 0, first, count, indices[:1], m + SKIP, 1, False)
    _per_channel(x[BIAS], 0, first, count, indices[:1], m + STEP_BIAS, 1, False)
    clear(s.state, 2 * VECTORS * slots)
    clear(m + D_SKIP, 2 * VECTORS)


@compiled
def _gather_matrices(x: Any, sample: int, group: int, states: int, positions: Any, s: ByState) -> None:
    for n in range(0, states, LANES):
        gather(view(x[B], sample, group, n), min(LANES, states - n), positions, s.B + n // LANES * ROW)
        gather(view(x[C], sample, group, n), min(LANES, states - n), positions, s.C + n // LANES * ROW)


@compiled
def _gather_steps(
    x: Any, sample: int, channel: int, lanes: int, positions: Any, m: int, v: int, use_softplus: bool
) -> None:
    gather(view(x[U], sample, 0, channel), lanes, positions, m + X)
    gather(view(x[DELTA], sample, 0, channel), lanes, positions, m + RAW)
    if x[Z, 0]:
        gather(view(x[Z], sample, 0, channel), lanes, positions, m + GATE)
    for t in range(0, len(positions), WIDE):
        raw = get_wide(m + RAW, t) + get(m + STEP_BIAS, v)
        dt = softplus(raw) if use_softplus else raw
        put(m + RAW, t, raw)
        put(m + DT, t, dt)
        put(m + DRIVE, t, dt * get_wide(m + X, t))
        put(m + OUT, t, get(m + SKIP, v) * get_wide(m + X, t))


@inlined
def _largest_step(m: int, steps: int) -> Vector:
    largest = splat(0.0)
    for t in range(steps):
        size = absolute(get(m + DT, t))
        largest = if_negative(largest - size, size, largest)
    return largest


@inlined
def _decays(m: int, steps: int, largest_step: Vector, rate_0: Vector, rate_1: Vector) -> None:
    """A step that is NaN may give any decay here; it still reaches the state through the input."""
    for row, rate in ((DECAY_0, rate_0 * LOG2_E), (DECAY_1, rate_1 * LOG2_E)):
        if all_below(absolute(largest_step * rate), SAFE_EXPONENT):
            for t in range(0, steps, WIDE):
                put(m + row, t, exp2_of_product(get_wide(m + DT, t), rate))
        else:
            for t in range(0, steps, WIDE):
                put(m + row, t, exp2(get_wide(m + DT, t) * rate))


@inlined
def _pair(matrix: int, n: int, t: int) -> tuple[Any, Any]:
    """B or C at step t, for states n and n + 1."""
    row = matrix + n // LANES * ROW + n % LANES * 4
    return load_one(row, FLOAT32, t * LANES), load_one(row, FLOAT32, t * LANES + 1)


@inlined
def _advance(m: int, s: ByState, n: int, t: int, h_0: Vector, h_1: Vector) -> tuple[Vector, Vector]:
    """One step of two states, and their part of the output."""
    (b_0, b_1), (c_0, c_1), drive = _pair(s.B, n, t), _pair(s.C, n, t), get(m + DRIVE, t)
    h_0, h_1 = fma(get(m + DECAY_0, t), h_0, drive * b_0), fma(get(m + DECAY_1, t), h_1, drive * b_1)
    put(m + OUT, t, fma(h_1, c_1, fma(h_0, c_0, get(m + OUT, t))))
    return h_0, h_1


@compiled
def _forward_task(task: int, x: Any, sizes: Any, order: Any, use_softplus: bool, m: int) -> None:
    sample, group, _, first, count = _locate(task, sizes)
    states, slots = sizes[3], _padded(sizes[3])
    indices, s = np.arange(states), _locate_by_state(m + BY_STATE, slots)
    _start_task(x, first, count, indices, m, s)
    for begin in range(0, len(order), CHUNK):
        positions = order[begin : begin + CHUNK]
        steps = len(positions)
        _gather_matrices(x, sample, group, states, positions, s)
        for v in range(-(-count // LANES)):
            channel, lanes = first + v * LANES, min(LANES, count - v * LANES)
            if x[STARTS, 0]:
                target = view(x[STARTS], sample, begin // CHUNK, channel)
                scatter(target, lanes, indices, s.state + v * slots * VECTOR_BYTES)
            _gather_steps(x, sample, channel, lanes, positions, m, v, use_softplus)
            largest_step = _largest_step(m, steps)
            for n in range(0, states, 2):
                i = v * slots + n
                _decays(m, steps, largest_step, get(s.rates, i), get(s.rates, i + 1))
                h_0, h_1 = get(s.state, i), get(s.state, i + 1)
                for t in range(steps):
                    h_0, h_1 = _advance(m, s, n, t, h_0, h_1)
                put(s.state, i, h_0)
                put(s.state, i + 1, h_1)
            if x[Z, 0]:
                for t in range(0, steps, WIDE):
                    gate = get_wide(m + GATE, t)
                    put(m + OUT, t, get_wide(m + OUT, t) * gate * sigmoid(gate))
            scatter(view(x[Y], sample, 0, channel), lanes, positions, m + OUT)
    _per_channel(x[LAST], sample, first, count, indices, s.state, slots, True)


@inlined
def _backward_pair(m: int, s: ByState, n: int, i: int, steps: int, largest_step: Vector) -> None:
    """Recompute a chunk of two states, then carry their gradients back through it."""
    rate_0, rate_1 = get(s.rates, i), get(s.rates, i + 1)
    _decays(m, steps, largest_step, rate_0, rate_1)
    h_0, h_1 = get(s.start, n), get(s.start, n + 1)
    dB, dC = s.dB + n * ROW, s.dC + n * ROW
    for t in range(steps):
        put(m + H_0, t, h_0)
        put(m + H_1, t, h_1)
        h_0, h_1 = _advance(m, s, n, t, h_0, h_1)
    # g is the gradient of the state after a step; q, of the state before it.
    q_0, q_1, d_rate_0, d_rate_1 = get(s.state, i), get(s.state, i + 1), splat(0.0), splat(0.0)
    for t in range(steps - 1, -1, -1):
        (b_0, b_1), (c_0, c_1) = _pair(s.B, n, t), _pair(s.C, n, t)
        d_out, drive, dt = get(m + D_OUT, t), get(m + DRIVE, t), get(m + DT, t)
        g_0, g_1 = fma(d_out, c_0, q_0), fma(d_out, c_1, q_1)
        q_0, q_1 = g_0 * get(m + DECAY_0, t), g_1 * get(m + DECAY_1, t)
        put(dC, t, fma(h_0, d_out, get(dC, t)))
        put(dC + ROW, t, fma(h_1, d_out, get(dC + ROW, t)))
        put(dB, t, fma(g_0, drive, get(dB, t)))
        put(dB + ROW, t, fma(g_1, drive, get(dB + ROW, t)))
        put(m + D_DRIVE, t, fma(g_1, b_1, fma(g_0, b_0, get(m + D_DRIVE, t))))
        h_0, h_1 = get(m + H_0, t), get(m + H_1, t)
        d_exponent_0, d_exponent_1 = q_0 * h_0, q_1 * h_1
        d_rate_0, d_rate_1 = fma(d_exponent_0, dt, d_rate_0), fma(d_exponent_1, dt, d_rate_1)
        put(m + D_DT, t, fma(d_exponent_1, rate_1, fma(d_exponent_0, rate_0, get(m + D_DT, t))))
    put(s.state, i, q_0)
    put(s.state, i + 1, q_1)
    put(s.d_rates, i, get(s.d_rates, i) + d_rate_0)
    put(s.d_rates, i + 1, get(s.d_rates, i + 1) + d_rate_1)


@inlined
def _through_gate(m: int, steps: int) -> None:
    """D_OUT becomes the gradient before the gate; GATE, what the output is multiplied by for z's gradient."""
    for t in range(0, steps, WIDE):
        gate, d_out = get_wide(m + GATE, t), get_wide(m + D_OUT, t)
        opened = sigmoid(gate)
        put(m + GATE, t, d_out * opened * fma(gate, 1.0 - opened, 1.0))
        put(m + D_OUT, t, d_out * gate * opened)


@inlined
def _input_gradients(m: int, v: int, steps: int, use_softplus: bool) -> None:
    """Leaves those of u in D_DRIVE, of delta in D_DT and of z in GATE."""
    for t in range(0, steps, WIDE):
        d_drive = get_wide(m + D_DRIVE, t)
        d_dt = fma(d_drive, get_wide(m + X, t), get_wide(m + D_DT, t))
        put(m + D_DT, t, d_dt * sigmoid(get_wide(m + RAW, t)) if use_softplus else d_dt)
        put(m + D_DRIVE, t, fma(d_drive, get_wide(m + DT, t), get_wide(m + D_OUT, t) * get(m + SKIP, v)))
        put(m + GATE, t, get_wide(m + GATE, t) * get_wide(m + OUT, t))
    d_skip, d_bias = splat(0.0), splat(0.0)
    for t in range(steps):
        d_skip, d_bias = fma(get(m + D_OUT, t), get(m + X, t), d_skip), d_bias + get(m + D_DT, t)
    put(m + D_SKIP, v, get(m + D_SKIP, v) + d_skip)
    put(m + D_BIAS, v, get(m + D_BIAS, v) + d_bias)


@compiled
def _backward_task(task: int, x: Any, sizes: Any, order: Any, use_softplus: bool, m: int) -> None:
    """Rows Y and LAST hold the gradients of the output and of the last state."""
    sample, group, tile, first, count = _locate(task, sizes)
    states, slots = sizes[3], _padded(sizes[3])
    indices, s = np.arange(states), _locate_by_state(m + BY_STATE, slots)
    _start_task(x, first, count, indices, m, s)
    _per_channel(x[LAST], sample, first, count, indices, s.state, slots, False)
    for begin in range((len(order) - 1) // CHUNK * CHUNK, -1, -CHUNK):
        positions = order[begin : begin + CHUNK]
        steps = len(positions)
        _gather_matrices(x, sample, group, states, positions, s)
        for n in range(2 * slots):
            clear(s.dB + n * ROW, steps)
        for v in range(-(-count // LANES)):
            channel, lanes = first + v * LANES, min(LANES, count - v * LANES)
            gather(view(x[STARTS], sample, begin // CHUNK, channel), lanes, indices, s.start)
            gather(view(x[Y], sample, 0, channel), lanes, positions, m + D_OUT)
            _gather_steps(x, sample, channel, lanes, positions, m, v, use_softplus)
            largest_step = _largest_step(m, steps)
            if x[Z, 0]:
                _through_gate(m, steps)
            clear(m + D_DT, steps)
            clear(m + D_DRIVE, steps)
            for n in range(0, states, 2):
                _backward_pair(m, s, n, v * slots + n, steps, largest_step)
            _input_gradients(m, v, steps, use_softplus)
            for tensor, row in ((DU, D_DRIVE), (DDELTA, D_DT), (DZ, GATE)):
                if x[tensor, 0]:
                    scatter(view(x[tensor], sample, 0, channel), lanes, positions, m + row)
        for tensor, rows in ((DB, s.dB), (DC, s.dC)):
            for n in range(0, states, LANES):
                for t in range(steps):
                    put(m + OUT, t, lane_sums(rows + n * ROW, t, ROW // VECTOR_BYTES))
                scatter(view(x[tensor], sample, tile, n), min(LANES, states - n), positions, m + OUT)
    _per_channel(x[DA], sample, first, count, indices, s.d_rates, slots, True)
    _per_channel(x[DD], sample, first, count, indices[:1], m + D_SKIP, 1, True)
    _per_channel(x[DBIAS], sample, first, count, indices[:1], m + D_BIAS, 1, True)


@njit(parallel=True, cache=True, nogil=True)
def run_tasks(x: Any, sizes: Any, order: Any, use_softplus: bool, is_backward: bool, scratch: Any) -> None:
    """`scratch` has the address of each worker's zeroed memory."""
    tasks = sizes[0] * sizes[2] * -(-sizes[1] // sizes[2] // TILE)
    for worker in prange(len(scratch)):
        for task in range(np.int64(worker), tasks, len(scratch)):
            if is_backward:
                _backward_task(task, x, sizes, order, use_softplus, scratch[worker])
            else:
                _forward_task(task, x, sizes, order, use_softplus, scratch[worker])
