"""The fused forward and backward kernels of the scan.

A task is one sample and up to TILE channels. It walks the sequence in chunks. Within a chunk it brings in 16 channels
at a time, and runs each one's recurrence. Tasks share nothing and do not depend on the number of threads, so every run
gives the same bits.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit, prange

from fedaim.ssm_kernels.cpu.maths import inlined, sigmoid, softplus
from fedaim.ssm_kernels.cpu.recurrence import (
    AHEAD,
    BLOCK,
    BS,
    BY_STATE,
    CS,
    D_BIAS,
    D_BS,
    D_CS,
    D_DRIVE,
    D_DT,
    D_OUT,
    D_RATES,
    D_SKIP,
    DRIVE,
    DT,
    GATE,
    OUT,
    RATES,
    SLOPE,
    SPARE,
    START,
    STATE,
    Place,
    X,
    advance,
    go_back,
)  # fmt: skip
from fedaim.ssm_kernels.cpu.simd import FLOAT32, LANES, WIDE, fma, splat, store_one
from fedaim.ssm_kernels.cpu.tiles import (
    BY_LANE,
    BY_STEP,
    CHUNK,
    ROW_BYTES,
    VECTOR_BYTES,
    clear,
    compiled,
    gather,
    get,
    get_wide,
    list_lines,
    number,
    put,
    scatter,
    view,
)  # fmt: skip

TILE = CHUNK  # so that one size of buffer serves for steps and for channels
ROW_VECTORS = CHUNK // LANES
LIST_BYTES = CHUNK // 2 * 8  # an address for each four steps, forwards and back
# Rows of the table of tensors. Each is (address, kind, four strides); an absent tensor has address 0.
U, DELTA, Z, Y, DU, DDELTA, DZ, B, C, A, D, BIAS, STARTS, LAST, DB, DC, DA, DD, DBIAS = range(19)


class Task(NamedTuple):
    sample: int
    group: int
    tile: int  # among all groups
    first: int  # channel
    channels: int
    states: int
    m: int  # the worker's scratch memory


def scratch_bytes(states: int) -> int:
    return BY_STATE + -(-states // LANES) * BLOCK


@inlined
def _block(task: Task, state: int) -> int:
    return task.m + BY_STATE + state // LANES * BLOCK


@compiled
def _states_in(x: Any, row: int, second: int, positions: Any, task: Task, buffer: int) -> None:
    """From a tensor whose lanes are states, to `buffer` in each block."""
    for n in range(0, task.states, LANES):
        source, lanes = view(x, row, task.sample, second, n), min(LANES, task.states - n)
        gather(source, lanes, positions, _block(task, n) + buffer, BY_STEP, task.m + SPARE)


@compiled
def _states_out(x: Any, row: int, second: int, positions: Any, task: Task, buffer: int) -> None:
    for n in range(0, task.states, LANES):
        target, lanes = view(x, row, task.sample, second, n), min(LANES, task.states - n)
        scatter(target, lanes, positions, _block(task, n) + buffer, BY_STEP, task.m + SPARE)


@inlined
def _clear_states(task: Task, buffer: int) -> None:
    for n in range(0, task.states, LANES):
        clear(_block(task, n) + buffer, CHUNK)


@compiled
def _channels(x: Any, row: int, start: int, positions: Any, task: Task, buffer: int, is_out: bool) -> None:
    """Moves the tile's 16 channels from `start` on."""
    if x[row, 0]:
        matrix, lanes = view(x, row, task.sample, 0, task.first + start), min(LANES, task.channels - start)
        if is_out:
            scatter(matrix, lanes, positions, task.m + buffer, BY_LANE, task.m + SPARE)
        else:
            gather(matrix, lanes, positions, task.m + buffer, BY_LANE, task.m + SPARE)


@compiled
def _look_ahead(x: Any, start: int, positions: Any, following: Any, task: Task) -> None:
    """Lists what the next 16 channels need: too many short streams for the processor to foresee."""
    start += LANES
    if start >= task.channels:
        start, positions = 0, following
    for row in range(DZ + 1):
        if x[row, 0] and len(positions):
            matrix = view(x, row, task.sample, 0, task.first + start)
            list_lines(matrix, positions, task.m + AHEAD + row * ROW_VECTORS * 8, LIST_BYTES)


@inlined
def _bring_in(x: Any, start: int, positions: Any, task: Task, use_softplus: bool, is_backward: bool) -> None:
    """Steps past the end get a length of zero, and so leave the state as it is."""
    for tensor, buffer in ((U, X), (DELTA, SLOPE), (Z, GATE)):
        _channels(x, tensor, start, positions, task, buffer, False)
    for lane in range(min(LANES, task.channels - start)):
        row, channel = task.m + lane * ROW_BYTES, task.first + start + lane
        skip, bias = number(x[D, 0], channel), number(x[BIAS, 0], channel)
        for i in range(0, -(-len(positions) // LANES), WIDE):
            dt = get_wide(row + SLOPE, i) + bias
            if use_softplus:
                dt, slope = softplus(dt)
                if is_backward:
                    put(row + SLOPE, i, slope)
            put(row + DT, i, dt)
            put(row + DRIVE, i, dt * get_wide(row + X, i))
            put(row + OUT, i, get_wide(row + X, i) * skip)
        _zero_past_end(row + DT, len(positions))


@inlined
def _zero_past_end(row: int, steps: int) -> None:
    for t in range(steps, -(-steps // LANES) * LANES):
        store_one(row, FLOAT32, t, np.float32(0))


@inlined
def _place(task: Task, channel: int, state: int, positions: Any) -> Place:
    row = task.m + channel % LANES * ROW_BYTES
    ahead = task.m + AHEAD + channel % LANES * LIST_BYTES
    return Place(task.m, row, _block(task, state), channel, ahead, -(-len(positions) // LANES) * LANES)


@compiled
def _forward_task(x: Any, task: Task, order: Any, channels: Any, use_softplus: bool) -> None:
    m = task.m
    _states_in(x, A, 0, channels, task, RATES)
    _clear_states(task, STATE)
    for begin in range(0, len(order), CHUNK):
        positions, following = order[begin : begin + CHUNK], order[begin + CHUNK : begin + 2 * CHUNK]
        _states_in(x, B, task.group, positions, task, BS)
        _states_in(x, C, task.group, positions, task, CS)
        if x[STARTS, 0]:
            _states_out(x, STARTS, begin // CHUNK, channels, task, STATE)
        for start in range(0, task.channels, LANES):
            _bring_in(x, start, positions, task, use_softplus, False)
            _look_ahead(x, start, positions, following, task)
            for channel in range(start, min(start + LANES, task.channels)):
                for n in range(0, task.states, LANES):
                    at = _place(task, channel, n, positions)
                    put(at.block + STATE, channel, advance(at, get(at.block + STATE, channel), False))
            for i in range(0, CHUNK if x[Z, 0] else 0, WIDE):
                gate = get_wide(m + GATE, i)
                put(m + OUT, i, get_wide(m + OUT, i) * gate * sigmoid(gate))
            _channels(x, Y, start, positions, task, OUT, True)
    _states_out(x, LAST, 0, channels, task, STATE)


@inlined
def _through_gate(m: int) -> None:
    """D_OUT becomes the gradient before the gate; GATE, what the output is multiplied by for z's gradient."""
    for i in range(0, CHUNK, WIDE):
        gate, d_out = get_wide(m + GATE, i), get_wide(m + D_OUT, i)
        opened = sigmoid(gate)
        put(m + GATE, i, d_out * opened * fma(gate, 1.0 - opened, 1.0))
        put(m + D_OUT, i, d_out * gate * opened)


@compiled
def _input_gradients(x: Any, start: int, steps: int, task: Task, use_softplus: bool) -> None:
    """Leaves those of u in D_DRIVE, of delta in D_DT and of z in GATE."""
    vectors = -(-steps // LANES)
    for channel in range(start, min(start + LANES, task.channels)):
        row, skip = task.m + channel % LANES * ROW_BYTES, number(x[D, 0], task.first + channel)
        for i in range(0, vectors, WIDE):
            d_drive = get_wide(row + D_DRIVE, i)
            d_dt = fma(d_drive, get_wide(row + X, i), get_wide(row + D_DT, i))
            put(row + D_DT, i, d_dt * get_wide(row + SLOPE, i) if use_softplus else d_dt)
            put(row + D_DRIVE, i, fma(d_drive, get_wide(row + DT, i), get_wide(row + D_OUT, i) * skip))
            put(row + GATE, i, get_wide(row + GATE, i) * get_wide(row + OUT, i))
        _zero_past_end(row + D_DT, steps)
        d_skip, d_bias = splat(0.0), splat(0.0)
        for i in range(vectors):
            d_skip, d_bias = fma(get(row + D_OUT, i), get(row + X, i), d_skip), d_bias + get(row + D_DT, i)
        put(task.m + D_SKIP, channel, get(task.m + D_SKIP, channel) + d_skip)
        put(task.m + D_BIAS, channel, get(task.m + D_BIAS, channel) + d_bias)


@compiled
def _backward_task(x: Any, task: Task, order: Any, channels: Any, use_softplus: bool) -> None:
    """Rows Y and LAST hold the gradients of the output and of the last state."""
    m = task.m
    _states_in(x, A, 0, channels, task, RATES)
    _states_in(x, LAST, 0, channels, task, STATE)
    _clear_states(task, D_RATES)
    clear(m + D_SKIP, TILE)
    clear(m + D_BIAS, TILE)
    for begin in range((len(order) - 1) // CHUNK * CHUNK, -1, -CHUNK):
        positions, following = order[begin : begin + CHUNK], order[max(0, begin - CHUNK) : begin]
        _states_in(x, B, task.group, positions, task, BS)
        _states_in(x, C, task.group, positions, task, CS)
        _states_in(x, STARTS, begin // CHUNK, channels, task, START)
        _clear_states(task, D_BS)
        _clear_states(task, D_CS)
        for start in range(0, task.channels, LANES):
            _channels(x, Y, start, positions, task, D_OUT, False)
            _bring_in(x, start, positions, task, use_softplus, True)
            if x[Z, 0]:
                _through_gate(m)
            _look_ahead(x, start, positions, following, task)
            clear(m + D_DT, CHUNK)
            clear(m + D_DRIVE, CHUNK)
            for channel in range(start, min(start + LANES, task.channels)):
                for n in range(0, task.states, LANES):
                    go_back(_place(task, channel, n, positions))
            _input_gradients(x, start, len(positions), task, use_softplus)
            for tensor, buffer in ((DU, D_DRIVE), (DDELTA, D_DT), (DZ, GATE)):
                _channels(x, tensor, start, positions, task, buffer, True)
        _states_out(x, DB, task.tile, positions, task, D_BS)
        _states_out(x, DC, task.tile, positions, task, D_CS)
    _states_out(x, DA, 0, channels, task, D_RATES)
    for tensor, buffer in ((DD, D_SKIP), (DBIAS, D_BIAS)):
        for channel in range(task.channels):
            total = 0.0
            for lane in range(LANES):
                total += number(m + buffer + channel * VECTOR_BYTES, lane)
            store_one(x[tensor, 0], FLOAT32, task.sample * x[tensor, 4] + task.first + channel, np.float32(total))


@njit(parallel=True, cache=True, nogil=True)
def run_tasks(
    x: Any, sizes: Any, order: Any, indices: Any, use_softplus: bool, is_backward: bool, scratch: Any
) -> None:
    """`indices` counts the channels. `scratch` has the address of each worker's zeroed memory."""
    batch, channels, groups, states = sizes
    per_group = channels // groups
    tiles = -(-per_group // TILE)
    for worker in prange(len(scratch)):
        count = batch * groups * tiles
        for index in range(np.int64(worker) * count // len(scratch), (np.int64(worker) + 1) * count // len(scratch)):
            sample, tile = divmod(index, groups * tiles)
            group, start = tile // tiles, tile % tiles * TILE
            first, size = group * per_group + start, min(TILE, per_group - start)
            task = Task(sample, group, tile, first, size, states, scratch[worker])
            if is_backward:
                _backward_task(x, task, order, indices[first : first + size], use_softplus)
            else:
                _forward_task(x, task, order, indices[first : first + size], use_softplus)
