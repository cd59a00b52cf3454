"""Moves pieces of tensors, whatever their type and strides, to and from small float32 buffers.

A buffer is an address. A view is (address, kind, lane stride, step stride). A buffer for 16 lanes and a chunk of
steps is laid out either by step, with a vector of the lanes for each, or by lane, with a row of the steps for each.
"""

from typing import Any

from numba import njit

from fedaim.ssm_kernels.cpu.maths import Vector, inlined
from fedaim.ssm_kernels.cpu.simd import (
    FLOAT32,
    LANES,
    TILE_SIDE,
    backwards,
    list_address,
    load,
    load_one,
    load_wide,
    splat,
    store,
    store_one,
    transpose_tile,
)

CHUNK = 64
VECTOR_BYTES, ROW_BYTES = 4 * LANES, 4 * CHUNK
BY_STEP, BY_LANE = VECTOR_BYTES, ROW_BYTES  # a layout is named by the bytes from one row of a square to the next
View = tuple[int, int, int, int]
compiled = njit(error_model="numpy", _nrt=False)


@inlined
def get(buffer: int, i: int) -> Vector:
    return load(buffer, FLOAT32, i * LANES)


@inlined
def get_wide(buffer: int, i: int) -> Vector:
    """Vectors i to i + WIDE - 1."""
    return load_wide(buffer, FLOAT32, i * LANES)


@inlined
def number(buffer: int, i: int) -> float:
    return load_one(buffer, FLOAT32, i)


@inlined
def put(buffer: int, i: int, value: Vector) -> None:
    store(buffer, FLOAT32, i * LANES, value)


@inlined
def item_bytes(kind: int) -> int:
    return 4 if kind == FLOAT32 else 2


@inlined
def view(x: Any, row: int, first: int, second: int, lane: int) -> View:
    """From a table's row (address, kind, four strides), the matrix at [first, second], from `lane` on."""
    offset = first * x[row, 2] + second * x[row, 3] + lane * x[row, 4]
    return x[row, 0] + offset * item_bytes(x[row, 1]), x[row, 1], x[row, 4], x[row, 5]


@inlined
def clear(buffer: int, count: int) -> None:
    for i in range(count):
        put(buffer, i, splat(0.0))


@compiled
def _transpose(source: int, source_row: int, target: int, target_row: int) -> None:
    for i in (0, TILE_SIDE):
        for j in (0, TILE_SIDE):
            transpose_tile(source + i * source_row + 4 * j, source_row, target + j * target_row + 4 * i, target_row)


@inlined
def _plan(matrix: View, positions: Any, t: int) -> tuple[int, int, int]:
    """For the 16 steps from t: how many exist, their direction in memory, and the layout that is quick to move."""
    count, direction = min(LANES, len(positions) - t), 0
    if count == LANES and matrix[3] == 1:
        direction = positions[t + 1] - positions[t]
        if abs(direction) != 1 or positions[t + LANES - 1] - positions[t] != (LANES - 1) * direction:
            direction = 0
    return count, direction, BY_LANE if direction else BY_STEP


@compiled
def gather(source: View, lanes: int, positions: Any, buffer: int, layout: int, spare: int) -> None:
    """Step t gets what is at `positions[t]`. Zeros fill the other lanes, and the steps up to a multiple of 16."""
    address, kind, lane_stride, stride = source
    for t in range(0, len(positions), LANES):
        square = buffer + t * (4 if layout == BY_LANE else VECTOR_BYTES)
        count, direction, quick = _plan(source, positions, t)
        place, row = (square, layout) if quick == layout else (spare, VECTOR_BYTES)
        if count < LANES or lanes < LANES:
            for i in range(LANES):
                put(place + i * row, 0, splat(0.0))
        if direction:
            first = min(positions[t], positions[t + LANES - 1])
            for lane in range(lanes):
                values = load(address, kind, lane * lane_stride + first)
                put(place + lane * row, 0, values if direction == 1 else backwards(values))
        elif lanes == LANES and lane_stride == 1:
            for i in range(count):
                put(place + i * row, 0, load(address, kind, positions[t + i] * stride))
        else:
            for i in range(count):
                for lane in range(lanes):
                    value = load_one(address, kind, lane * lane_stride + positions[t + i] * stride)
                    store_one(place + i * row, FLOAT32, lane, value)
        if quick != layout:
            _transpose(spare, VECTOR_BYTES, square, layout)


@compiled
def scatter(target: View, lanes: int, positions: Any, buffer: int, layout: int, spare: int) -> None:
    """The inverse of `gather`."""
    address, kind, lane_stride, stride = target
    for t in range(0, len(positions), LANES):
        square = buffer + t * (4 if layout == BY_LANE else VECTOR_BYTES)
        count, direction, quick = _plan(target, positions, t)
        place, row = (square, layout) if quick == layout else (spare, VECTOR_BYTES)
        if quick != layout:
            _transpose(square, layout, spare, VECTOR_BYTES)
        if direction:
            first = min(positions[t], positions[t + LANES - 1])
            for lane in range(lanes):
                values = get(place + lane * row, 0)
                store(address, kind, lane * lane_stride + first, values if direction == 1 else backwards(values))
        elif lanes == LANES and lane_stride == 1:
            for i in range(count):
                store(address, kind, positions[t + i] * stride, get(place + i * row, 0))
        else:
            for i in range(count):
                for lane in range(lanes):
                    value = number(place + i * row, lane)
                    store_one(address, kind, lane * lane_stride + positions[t + i] * stride, value)


@inlined
def list_lines(matrix: View, positions: Any, listed: int, stride: int) -> None:
    """The cache lines that `gather` will read, four in each of 16 lists that are `stride` bytes apart."""
    address, kind, lane_stride, step_stride = matrix
    size, last = item_bytes(kind), len(positions) - 1
    for i in range(CHUNK // LANES):
        if lane_stride == 1:
            for part in range(LANES):
                step = positions[min(i * LANES + part, last)]
                list_address(listed + part * stride, i, address + step * step_stride * size)
        else:
            first = address + positions[min(i * LANES + LANES - 1, last)] * step_stride * size
            for lane in range(LANES):
                list_address(listed + lane * stride, i, first + lane * lane_stride * size)
