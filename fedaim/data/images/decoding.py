"""What the decoders of all image formats have in common."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from PIL.Image import Image

from fedaim.settings.view import DEFAULT_VIEW, View

# Remarks on an image that could be read.
BURNED_IN_TEXT = "burned-in text"
SEVERAL_FRAMES = "several frames"
FIRST_VOLUME = "first volume"
NO_ORIENTATION = "no orientation"
MORE_BANDS = "more bands"
CT_WITHOUT_WINDOW = "CT without a window"
REPEATED_SLICE = "repeated slice"
FOLDER_OF_FRAMES = "folder of frames"
BLANK = "blank"
VIEWED = "viewed"  # its pixels depend on this view, so its features are filed under the view's mark
ORDINARY = "ordinary"  # its pixels are the same in every view

T = TypeVar("T")
LARGE_PIXELS = 25_000_000
_BLANK_LEVELS = 4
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


def is_blank(pictures: Sequence[Image]) -> bool:
    """All black, all white or all one grey."""
    ends: list[Any] = [end for picture in pictures for band in picture.getextrema() for end in band]  # type: ignore[union-attr]
    return max(ends) - min(ends) <= _BLANK_LEVELS


@dataclass(frozen=True)
class Wanted:
    most: int  # frames
    side: int = 1024  # a larger frame comes back smaller, with both sides still this long
    checks_all: bool = False  # decode the other frames too, to find any damage
    view: View = DEFAULT_VIEW

    def of(self, count: int) -> list[int]:
        """The middles of equal parts."""
        taken = min(self.most, count)
        return [(2 * part + 1) * count // (2 * taken) for part in range(taken)]

    def in_time(self, starts: Sequence[float], end: float) -> list[int]:
        """The frames that show in the middles of equal times. One that shows for long may be taken twice."""
        gaps = sorted(later - earlier for earlier, later in pairwise(starts))
        if len(starts) <= self.most or gaps[0] <= 0 or gaps[-1] < 1.5 * gaps[0]:  # an even rate, however it is rounded
            return self.of(len(starts))
        length = max(end, starts[-1]) - starts[0]
        return [bisect_right(starts, starts[0] + length * (part + 0.5) / self.most) - 1 for part in range(self.most)]

    def read(self, frame: Callable[[int], T], count: int, places: Sequence[int]) -> dict[int, T]:
        """In rising order."""
        found = ((place, frame(place)) for place in (range(count) if self.checks_all else sorted(places)))
        return {place: values for place, values in found if place in places}

    def shrunk(self, frame: Image) -> Image:
        return frame.convert("RGB").reduce(max(1, min(frame.size) // self.side))
