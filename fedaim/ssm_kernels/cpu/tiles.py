"""Moves pieces of tensors, whatever their type and strides, to and from small float32 buffers.

A buffer is an address, and holds vectors. A view is (address, kind, lane stride, step stride).
"""

from typing import Any

from numba import njit

from fedaim.ssm_kernels.cpu.maths import Vector, inlined
from fedaim.ssm_kernels.cpu.simd import (
    FLOAT32,
    LANES,
    load,
    load_one,
    load_wide,
    prefetch,
    splat,
    store,
    store_one,
    transpose,
)

VECTOR_BYTES = 4 * LANES
View = tuple[int, int, int, int]
compiled = njit(error_model="numpy")


@inlined
def get(buffer: int, i: int) -> Vector:
    return load(buffer, FLOAT32, i * LANES)


@inlined
def get_wide(buffer: int, i: int) -> Vector:
    """Vectors i to i + WIDE - 1."""
    return load_wide(buffer, FLOAT32, i * LANES)


@inlined
def put(buffer: int, i: int, value: Vector) -> None:
    store(buffer, FLOAT32, i * LANES, value)


@inlined
def view(tensor: Any, first: int, second: int, lane: int) -> View:
    """From a row (address, kind, four strides), the matrix at [first, second], from row `lane` on."""
    offset = first * tensor[2] + second * tensor[3] + lane * tensor[4]
    return tensor[0] + offset * (4 if tensor[1] == FLOAT32 else 2), tensor[1], tensor[4], tensor[5]


@inlined
def clear(buffer: int, count: int) -> None:
    for i in range(count):
        put(buffer, i, splat(0.0))


@inlined
def _eight(address: int, kind: int, i: int, stride: int) -> Any:
    return (
        load(address, kind, i),
        load(address, kind, i + stride),
        load(address, kind, i + 2 * stride),
        load(address, kind, i + 3 * stride),
        load(address, kind, i + 4 * stride),
        load(address, kind, i + 5 * stride),
        load(address, kind, i + 6 * stride),
        load(address, kind, i + 7 * stride),
    )


@inlined
def _store_eight(address: int, kind: int, i: int, stride: int, rows: Any) -> None:
    store(address, kind, i, rows[0])
    store(address, kind, i + stride, rows[1])
    store(address, kind, i + 2 * stride, rows[2])
    store(address, kind, i + 3 * stride, rows[3])
    store(address, kind, i + 4 * stride, rows[4])
    store(address, kind, i + 5 * stride, rows[5])
    store(address, kind, i + 6 * stride, rows[6])
    store(address, kind, i + 7 * stride, rows[7])


@inlined
def _direction(positions: Any, t: int) -> int:
    """1 or -1 if the eight steps from t are neighbours in memory, else 0."""
    direction = positions[t + 1] - positions[t]
    return direction if abs(direction) == 1 and positions[t + 7] - positions[t] == 7 * direction else 0


@inlined
def _prefetch_next_lanes(matrix: View, position: int) -> None:
    """The kernels come to these rows next. They are too many short streams for the processor to foresee."""
    address, kind, lane_stride, _ = matrix
    for lane in range(LANES, 2 * LANES):
        prefetch(address + (lane * lane_stride + position) * (4 if kind == FLOAT32 else 2))


@compiled
def gather(source: View, lanes: int, positions: Any, buffer: int) -> None:
    """Vector t of the buffer gets `lanes` rows at `positions[t]`, and zeros in its other lanes."""
    address, kind, lane_stride, stride = source
    t, steps = 0, len(positions)
    while t < steps:
        direction = _direction(positions, t) if lanes == LANES and stride == 1 and t + LANES <= steps else 0
        if lanes == LANES and lane_stride == 1:
            put(buffer, t, load(address, kind, positions[t] * stride))
        elif direction:
            first = t if direction == 1 else t + 7
            _prefetch_next_lanes(source, positions[first])
            block = transpose(_eight(address, kind, positions[first], lane_stride))
            _store_eight(buffer, FLOAT32, first * LANES, direction * LANES, block)
            t += LANES - 1
        else:
            put(buffer, t, splat(0.0))
            for lane in range(lanes):
                value = load_one(address, kind, lane * lane_stride + positions[t] * stride)
                store_one(buffer, FLOAT32, t * LANES + lane, value)
        t += 1


@compiled
def scatter(target: View, lanes: int, positions: Any, buffer: int) -> None:
    """The inverse of `gather`."""
    address, kind, lane_stride, stride = target
    t, steps = 0, len(positions)
    while t < steps:
        direction = _direction(positions, t) if lanes == LANES and stride == 1 and t + LANES <= steps else 0
        if lanes == LANES and lane_stride == 1:
            store(address, kind, positions[t] * stride, get(buffer, t))
        elif direction:
            first = t if direction == 1 else t + 7
            _prefetch_next_lanes(target, positions[first])
            block = transpose(_eight(buffer, FLOAT32, first * LANES, direction * LANES))
            _store_eight(address, kind, positions[first], lane_stride, block)
            t += LANES - 1
        else:
            for lane in range(lanes):
                value = load_one(buffer, FLOAT32, t * LANES + lane)
                store_one(address, kind, lane * lane_stride + positions[t] * stride, value)
        t += 1


@inlined
def lane_sums(buffer: int, i: int, stride: int) -> Vector:
    """Lane k of the result is the sum of the lanes of vector i + k x stride."""
    x = transpose(_eight(buffer, FLOAT32, i * LANES, stride * LANES))
    return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]))
