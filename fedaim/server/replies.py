"""Checks a site's reply before any of it is used. No text from a site is ever logged or stored."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from fedaim.federation.compression import Layout, decompress
from fedaim.federation.protocol import EXTRACTOR_NUMBERS, REASONS
from fedaim.storage.checkpoints import Arrays

MAX_IMAGES = 10_000_000
MAX_SIZE = 20_000  # of a feature vector or the concept list
MAX_CHANGE = 1_000.0  # of one weight in one round; honest updates are thousands of times smaller
_NPY_HEADER = 256


class Encoded(Protocol):
    """A tensor as it arrived, so that its size can be checked before it is read."""

    data: bytes

    def numpy(self) -> np.ndarray: ...


@dataclass(frozen=True)
class Received:
    """A reply that nothing has checked yet."""

    arrays: Mapping[str, Encoded] = field(default_factory=dict)
    numbers: dict[str, Any] = field(default_factory=dict)
    error: int | None = None


class BadReply(Exception):
    """Completes the sentence "SITE ..."."""


def check_error(message: Received) -> None:
    if message.error is not None:
        raise BadReply(REASONS.get(message.error, "could not be reached"))


def read_numbers(message: Received, allowed: Collection[str]) -> dict[str, float]:
    check_error(message)
    return check_numbers(message.numbers, allowed)


def check_numbers(given: dict, allowed: Collection[str]) -> dict[str, float]:
    if not all(key in allowed and isinstance(v, int | float) and math.isfinite(v) for key, v in given.items()):
        raise BadReply("sent numbers that are unknown or not finite")
    return given


def read_arrays(message: Received, layout: Layout | None = None) -> Arrays:
    """With a layout, exactly its names, shapes and types."""
    check_error(message)
    record = message.arrays
    if layout is None:
        return {name: _decode(array) for name, array in record.items()}
    if set(record) != set(layout):
        raise BadReply("sent other tensors than the agreed ones")
    arrays = {}
    for name, (shape, dtype) in layout.items():
        if len(record[name].data) > math.prod(shape) * np.dtype(dtype).itemsize + _NPY_HEADER:
            raise BadReply(f"sent too many bytes for {name}")
        arrays[name] = _decode(record[name])
        if (arrays[name].shape, arrays[name].dtype) != (shape, dtype):
            raise BadReply(f"sent {name} with the wrong shape or type")
    return arrays


def read_update(message: Received, layout: Layout) -> Arrays:
    with np.errstate(all="ignore"):
        return check_values(decompress(read_arrays(message, layout)))


def check_values(arrays: Arrays) -> Arrays:
    for array in arrays.values():
        if array.dtype != np.float32 or not np.abs(array).max(initial=0) <= MAX_CHANGE:
            raise BadReply("sent values that are not finite, or absurdly large")
    return arrays


def check_extractor(numbers: dict[str, int], grid: int) -> None:
    """The server builds aimNet to these sizes, so they must be sane."""
    if set(numbers) != set(EXTRACTOR_NUMBERS) or numbers["grid"] != grid:
        raise BadReply("did not describe the agreed features")
    if not all(1 <= numbers[key] <= MAX_SIZE for key in ("feature_width", "concepts")):
        raise BadReply("claims features of an absurd size")


def is_tensor_name(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9_.]{1,200}", name) is not None


def _decode(array: Encoded) -> np.ndarray:
    try:
        return np.asarray(array.numpy(), order="C")
    except Exception:  # NumPy raises many kinds on a forged header; it never unpickles here
        raise BadReply("sent a tensor that cannot be read") from None
