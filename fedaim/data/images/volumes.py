"""Cuts a volume into frames by its geometry, so that the order of its axes in a file does not matter.

Directions are DICOM's: x to the patient's left, y to the back, z to the head.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from fedaim.data.containers.stored import most_unpacked
from fedaim.data.images.decoding import LARGE_PIXELS, Refused, Wanted
from fedaim.data.limits import ALWAYS_UNPACKED_BYTES, MAX_EXPANSION, MAX_VOXELS

THICKER = 1.2  # spacings that differ by less count as equal
# By the axis that frames follow: the axes of their rows and columns, as a radiologist views them.
_VIEWS = {0: (2, 1), 1: (2, 0), 2: (1, 0)}


@dataclass(frozen=True)
class Volume:
    shape: tuple[int, int, int]  # stored slices, rows, columns
    steps: np.ndarray  # (3, 3): for each of those, the move from one voxel to the next, in mm
    read: Callable[[int], np.ndarray]  # a stored slice. It is asked in rising order


def check_size(frames: int, rows: int, columns: int) -> None:
    if frames * rows * columns > MAX_VOXELS:
        raise Refused(f"has over {MAX_VOXELS // 10**9} billion voxels")
    if rows * columns > LARGE_PIXELS:
        raise Refused(f"has frames of over {LARGE_PIXELS // 10**6} million pixels")


def check_unpacked(size: int, unpacked: int) -> None:
    if unpacked > most_unpacked(size):
        raise Refused(
            f"unpacks to over {ALWAYS_UNPACKED_BYTES // 10**6} MB and over {MAX_EXPANSION} times its size. "
            "If you trust it, store it without compression"
        )


def frames_of(volume: Volume, wanted: Wanted) -> tuple[np.ndarray, int]:
    """(frames, rows, columns[, colours]), and how many there are in all. One stored slice is held at a time."""
    spacings = np.linalg.norm(volume.steps, axis=1)
    if not np.isfinite(spacings).all() or abs(np.linalg.det(volume.steps)) <= 1e-6 * spacings.prod():
        raise Refused("has a geometry that describes no volume")
    cosines = np.abs(volume.steps) / spacings[:, None]
    stored = max(permutations(range(3)), key=lambda axes: cosines[axes, range(3)].sum())  # for x, y and z
    # Frames are the thick slices that the scanner took. Where none are thicker, they are cut across the body.
    thickness = [np.inf if volume.shape[axis] == 1 else spacings[axis] for axis in stored]
    across = int(np.argmax(thickness)) if max(thickness) > THICKER * np.median(thickness) else 2
    along, (down, right) = stored[across], _VIEWS[across]
    count = volume.shape[along]
    check_size(count, volume.shape[stored[down]], volume.shape[stored[right]])
    places = [place if volume.steps[along, across] > 0 else count - 1 - place for place in wanted.of(count)]
    if along == 0:
        kept = wanted.read(volume.read, count, places)
        block = np.stack([kept[place] for place in places])
    else:
        block = np.stack([volume.read(k).take(places, axis=along - 1) for k in range(volume.shape[0])])
    block = np.moveaxis(block, (along, stored[down], stored[right]), (0, 1, 2))
    for place, axis in ((1, down), (2, right)):
        if (volume.steps[stored[axis], axis] > 0) == (axis == 2):  # the head is at the top
            block = np.flip(block, place)
    return block, count
