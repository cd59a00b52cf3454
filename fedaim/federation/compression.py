"""Updates on the wire, in float32, float16 or 8 bits."""

from collections.abc import Container

import numpy as np

from fedaim.federation.protocol import Shapes
from fedaim.storage.checkpoints import Arrays, State

SCALES = "scales"  # with int8: one float32 for each tensor, in the order of their sorted names
Layout = dict[str, tuple[tuple[int, ...], str]]  # name > shape and type


def wire_layout(shapes: Shapes, precision: str) -> Layout:
    layout = {name: (shape, precision) for name, shape in shapes.items()}
    return {**layout, SCALES: ((len(shapes),), "float32")} if precision == "int8" else layout


def compress(update: Arrays, precision: str) -> Arrays:
    if precision != "int8":
        return {name: array.astype(precision) for name, array in update.items()}
    names = sorted(update)
    scales = np.array([np.abs(update[name]).max(initial=1e-30) / 127 for name in names], dtype=np.float32)
    steps = {name: np.rint(update[name] / s).astype(np.int8) for name, s in zip(names, scales, strict=True)}
    return {**steps, SCALES: scales}


def decompress(arrays: Arrays) -> Arrays:
    if SCALES not in arrays:
        return {name: array.astype(np.float32, copy=False) for name, array in arrays.items()}
    names = sorted(arrays.keys() - {SCALES})
    return {name: arrays[name] * scale for name, scale in zip(names, arrays[SCALES], strict=True)}


def only(arrays: Arrays, names: Container[str]) -> Arrays:
    """Some of the tensors of a compressed update."""
    kept = {name: array for name, array in arrays.items() if name in names}
    if SCALES in arrays:
        kept[SCALES] = arrays[SCALES][[name in names for name in sorted(arrays.keys() - {SCALES})]]
    return kept


class Compressor:
    """With error feedback: what one round's rounding loses is added to the next round's update."""

    def __init__(self, precision: str) -> None:
        self._precision = precision
        self._unsent: Arrays = {}

    def compress(self, update: Arrays) -> Arrays:
        if self._precision == "float32":
            return update
        owed = {name: array + self._unsent.get(name, np.float32(0)) for name, array in update.items()}
        sent = compress(owed, self._precision)
        self._unsent = {name: owed[name] - array for name, array in decompress(sent).items()}
        return sent

    def state(self) -> State:
        return State(self._unsent)

    def restore(self, state: State) -> None:
        self._unsent = state.arrays
