"""One channel's recurrence over one chunk, with 16 states in the lanes of a vector.

Laid out this way, all that the loops touch fits the first-level cache, and the gradients of B and C add up over
channels in whole vectors. What must be summed over the states is folded, 16 steps at a time, into a vector of steps.
"""

from typing import NamedTuple

from fedaim.ssm_kernels.cpu.maths import LOG2_E, SAFE_EXPONENT, Vector, exp2, exp2_of_product, inlined
from fedaim.ssm_kernels.cpu.simd import (
    LANES,
    WIDE,
    absolute,
    all_below,
    fma,
    fold_1,
    fold_2,
    fold_4,
    fold_8,
    greatest,
    if_negative,
    load_spread,
    prefetch_listed,
    splat,
)
from fedaim.ssm_kernels.cpu.tiles import CHUNK, VECTOR_BYTES, get, number, put

# A worker's scratch memory, as offsets in bytes. Each buffer is a little longer than it needs to be, so that no
# two share their low address bits.
BUFFER = (CHUNK + 5) * VECTOR_BYTES
# A row of steps for each of 16 channels...
X, SLOPE, DT, DRIVE, GATE, OUT, D_OUT, D_DT, D_DRIVE = range(0, 9 * BUFFER, BUFFER)
# ...a vector of states for each step, and sums on their way...
DECAY, HISTORY, SPARE = range(9 * BUFFER, 12 * BUFFER, BUFFER)
PARTS, OTHER_PARTS = SPARE, SPARE + CHUNK // 4 * VECTOR_BYTES
# ...the gradients of D and of the bias, with a vector for each channel of the tile, and the lists of addresses...
D_SKIP, D_BIAS, AHEAD, BY_STATE = range(12 * BUFFER, 16 * BUFFER, BUFFER)
# ...and last, for each 16 states, four buffers by step and four by channel. On the way back, STATE is a gradient.
BS, CS, D_BS, D_CS, RATES, STATE, D_RATES, START, BLOCK = range(0, 9 * BUFFER, BUFFER)


class Place(NamedTuple):
    m: int  # the scratch memory
    row: int  # plus a buffer's offset, the channel's row of steps
    block: int  # plus a buffer's offset, that buffer for these states
    channel: int  # in the tile
    ahead: int  # a list of the addresses to prefetch meanwhile
    steps: int  # a multiple of 16


@inlined
def _is_mild(at: Place, rate: Vector) -> bool:
    """Whether the quicker exponential will do. A NaN step may pass; it still reaches the state through the input."""
    largest = splat(0.0)
    for i in range(at.steps // LANES):
        size = absolute(get(at.row + DT, i))
        largest = if_negative(largest - size, size, largest)
    return all_below(largest * greatest(absolute(rate)), SAFE_EXPONENT)


@inlined
def _mild_decays(at: Place, first: int, rate: Vector) -> None:
    for t in range(0, 4, WIDE):
        put(at.m + DECAY, first + t, exp2_of_product(load_spread(at.row + DT + 4 * (first + t)), rate))


@inlined
def _fold_four(a: Vector, b: Vector, c: Vector, d: Vector) -> Vector:
    return fold_4(fold_8(a, b), fold_8(c, d))


@inlined
def _add_sums(parts: int, row: int, steps: int) -> None:
    """Finishes what `_fold_four` began."""
    for i in range(steps // LANES):
        first, second = (
            fold_2(get(parts, 4 * i), get(parts, 4 * i + 1)),
            fold_2(get(parts, 4 * i + 2), get(parts, 4 * i + 3)),
        )
        put(row, i, get(row, i) + fold_1(first, second))


@inlined
def _step(at: Place, t: int, h: Vector, is_backward: bool) -> tuple[Vector, Vector]:
    """The next state, and each state's part of the output."""
    if is_backward:
        put(at.m + HISTORY, t, h)
    h = fma(get(at.m + DECAY, t), h, get(at.block + BS, t) * number(at.row + DRIVE, t))
    if is_backward:
        put(at.block + D_CS, t, fma(h, number(at.row + D_OUT, t), get(at.block + D_CS, t)))
    return h, h * get(at.block + CS, t)


@inlined
def advance(at: Place, h: Vector, is_backward: bool) -> Vector:
    """Adds to the row OUT, and returns the last state. For the way back it also keeps each state, and sums dC."""
    rate = get(at.block + RATES, at.channel) * LOG2_E
    is_mild = _is_mild(at, rate)
    if is_mild:
        _mild_decays(at, 0, rate)
        _mild_decays(at, 4, rate)
    else:
        for t in range(0, at.steps, WIDE):
            put(at.m + DECAY, t, exp2(load_spread(at.row + DT + 4 * t) * rate))
    for i in range(at.steps // 4):
        # Each step waits for the last, so the decays of later ones are worked out meanwhile.
        if is_mild and 4 * i + 8 < at.steps:
            _mild_decays(at, 4 * i + 8, rate)
        prefetch_listed(at.ahead, i)
        h, a = _step(at, 4 * i, h, is_backward)
        h, b = _step(at, 4 * i + 1, h, is_backward)
        h, c = _step(at, 4 * i + 2, h, is_backward)
        h, d = _step(at, 4 * i + 3, h, is_backward)
        put(at.m + PARTS, i, _fold_four(a, b, c, d))
    _add_sums(at.m + PARTS, at.row + OUT, at.steps)
    return h


@inlined
def _step_back(at: Place, t: int, rate: Vector, q: Vector, d_rate: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    """g is the gradient of the state after the step; q, of the state before it."""
    g = fma(get(at.block + CS, t), number(at.row + D_OUT, t), q)
    q = g * get(at.m + DECAY, t)
    put(at.block + D_BS, t, fma(g, number(at.row + DRIVE, t), get(at.block + D_BS, t)))
    d_exponent = q * get(at.m + HISTORY, t)
    return q, fma(d_exponent, number(at.row + DT, t), d_rate), g * get(at.block + BS, t), d_exponent * rate


@inlined
def go_back(at: Place) -> None:
    """Recomputes the chunk from its first state, then carries the gradients back through it."""
    advance(at, get(at.block + START, at.channel), True)
    rate, q, d_rate = get(at.block + RATES, at.channel), get(at.block + STATE, at.channel), splat(0.0)
    for i in range(at.steps // 4 - 1, -1, -1):
        prefetch_listed(at.ahead, CHUNK // 4 + i)
        q, d_rate, drive_3, dt_3 = _step_back(at, 4 * i + 3, rate, q, d_rate)
        q, d_rate, drive_2, dt_2 = _step_back(at, 4 * i + 2, rate, q, d_rate)
        drive_late, dt_late = fold_8(drive_2, drive_3), fold_8(dt_2, dt_3)
        q, d_rate, drive_1, dt_1 = _step_back(at, 4 * i + 1, rate, q, d_rate)
        q, d_rate, drive_0, dt_0 = _step_back(at, 4 * i, rate, q, d_rate)
        put(at.m + PARTS, i, fold_4(fold_8(drive_0, drive_1), drive_late))
        put(at.m + OTHER_PARTS, i, fold_4(fold_8(dt_0, dt_1), dt_late))
    _add_sums(at.m + PARTS, at.row + D_DRIVE, at.steps)
    _add_sums(at.m + OTHER_PARTS, at.row + D_DT, at.steps)
    put(at.block + STATE, at.channel, q)
    put(at.block + D_RATES, at.channel, get(at.block + D_RATES, at.channel) + d_rate)
