"""What the decoders of all image formats have in common."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from PIL.Image import Image

# Remarks on an image that could be read.
BURNED_IN_TEXT = "burned-in text"
SEVERAL_FRAMES = "several frames"
FIRST_VOLUME = "first volume"
NO_ORIENTATION = "no orientation"
NEWLY_READABLE = "newly readable"  # the first release skipped it

T = TypeVar("T")
LARGE_PIXELS = 25_000_000
_one_large_image = threading.Lock()


class Refused(Exception):
    """Why an image is not read, worded to follow its name."""


def turn_for(pixels: int) -> AbstractContextManager[object]:
    """Large images are decoded one at a time, so that memory does not grow with the number of threads."""
    return _one_large_image if pixels > LARGE_PIXELS else nullcontext()


class Frames(NamedTuple):
    pictures: list[Image]
    length: int  # before any were left out
    remarks: list[str]


@dataclass(frozen=True)
class Wanted:
    most: int  # frames
    side: int = 1024  # a larger frame comes back smaller, with both sides still this long
    checks_all: bool = False  # decode the other frames too, to find any damage

    def of(self, count: int) -> list[int]:
        """The middles of equal parts."""
        taken = min(self.most, count)
        return [(2 * part + 1) * count // (2 * taken) for part in range(taken)]

    def read(self, frame: Callable[[int], T], count: int, places: Sequence[int]) -> dict[int, T]:
        """In rising order."""
        found = ((place, frame(place)) for place in (range(count) if self.checks_all else sorted(places)))
        return {place: values for place, values in found if place in places}

    def shrunk(self, frame: Image) -> Image:
        return frame.convert("RGB").reduce(max(1, min(frame.size) // self.side))
