"""What the decoders of all image formats have in common."""

import threading
from contextlib import AbstractContextManager, nullcontext

# Remarks on an image that could be read.
BURNED_IN_TEXT = "burned-in text"
SEVERAL_FRAMES = "several frames"
NEWLY_READABLE = "newly readable"  # the first release skipped it

LARGE_PIXELS = 25_000_000
_one_large_image = threading.Lock()


class Refused(Exception):
    """Why an image is not read, worded to follow its name."""


def turn_for(pixels: int) -> AbstractContextManager[object]:
    """Large images are decoded one at a time, so that memory does not grow with the number of threads."""
    return _one_large_image if pixels > LARGE_PIXELS else nullcontext()
