"""Frames of a DICOM series or of one file with several. As in `dicom`, no tag is ever quoted."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from statistics import median_low
from typing import IO, Any

import numpy as np
from PIL import Image

from fedaim.data.images import dicom
from fedaim.data.images.decoding import FIRST_VOLUME, REPEATED_SLICE, VIEWED, Frames, Refused, Wanted
from fedaim.data.images.values import Measured
from fedaim.data.images.volumes import Volume, check_size, frames_of
from fedaim.data.limits import MAX_FRAMES
from fedaim.settings.view import View

SAME_PLACE, SAME_SLICE = 0.01, 0.1  # mm, or this share of the thickness and of the usual gap
WIDEST_GAP = 1.5  # times the usual one between slices of that thickness
_MOST_VIEWS = 16
_GEOMETRY = "is DICOM whose positions or orientation are damaged"


@dataclass(frozen=True)
class Slice:
    header: Any
    index: int  # in its file
    time: float | None  # gives the order where position does not
    stored: Callable[[], np.ndarray]

    def tag(self, sequence: str, name: str) -> np.ndarray | None:
        value = dicom.group(self.header, sequence, self.index).get(name)
        return np.array(value, dtype=np.float64) if value else None

    def position(self, normal: np.ndarray) -> np.ndarray | None:
        """Older files give one position, and each frame's distance from it."""
        found, header = self.tag("PlanePositionSequence", "ImagePositionPatient"), self.header
        if found is None or "PerFrameFunctionalGroupsSequence" in header or dicom.frame_count(header) == 1:
            return found
        if offsets := header.get("GridFrameOffsetVector"):
            return found + normal * (offsets[self.index] - offsets[0])
        return found + normal * self.index * float(header.get("SpacingBetweenSlices") or 0) * (
            "FrameTime" not in header
        )

    def thickness(self) -> float:
        return dicom.first(dicom.group(self.header, "PixelMeasuresSequence", self.index), "SliceThickness") or 0

    def values(self, view: View) -> np.ndarray:
        with dicom.blaming(dicom.BAD_PIXELS):
            return dicom.measured(self.stored(), self.header, self.index, view)


def read_file(file: IO[bytes], header: Any, wanted: Wanted) -> Frames:
    from pydicom import pixels, uid

    if (count := dicom.frame_count(header)) > MAX_FRAMES:
        raise Refused(f"has over {MAX_FRAMES:,} frames")
    is_seekable = header.preamble and header.file_meta.TransferSyntaxUID != uid.DeflatedExplicitVRLittleEndian
    source = file if is_seekable else dicom.read_header(file, with_pixels=True)

    def reader(index: int) -> Callable[[], np.ndarray]:
        return lambda: pixels.pixel_array(source, index=index)  # type: ignore[arg-type]

    return _stack([Slice(header, index, index, reader(index)) for index in range(count)], wanted)


def read_series(files: Sequence[Callable[[], AbstractContextManager[IO[bytes]]]], wanted: Wanted) -> Frames | list[int]:
    """For a study's views, such as a chest from the front and the side, only the order of the files."""
    slices = list(map(_slice_in, files))
    with dicom.blaming("is a damaged DICOM series"):
        kinds = {(str(one.header.get("SeriesInstanceUID")), one.header.Rows, one.header.Columns) for one in slices}
        if (
            len(kinds) > 1
            and not any(one.header.get("ImagePositionPatient") for one in slices)
            and len(slices) <= _MOST_VIEWS
        ):
            numbers = [
                (dicom.first(s.header, "SeriesNumber") or 0, s.time or 0, str(s.header.get("SOPInstanceUID")))
                for s in slices
            ]
            return sorted(range(len(slices)), key=numbers.__getitem__)
        if (count := len({str(one.header.get("SeriesInstanceUID")) for one in slices})) > 1:
            raise Refused(f"holds {count} DICOM series. Give each a folder of its own")
        if any(dicom.frame_count(one.header) > 1 for one in slices):
            raise Refused("holds DICOM files with several frames each. Name one, or list them in order")
        if len({(one.header.Rows, one.header.Columns, one.header.PhotometricInterpretation) for one in slices}) > 1:
            raise Refused("is a DICOM series whose slices differ in size or colour")
    return _stack(slices, wanted)


def _slice_in(opened: Callable[[], AbstractContextManager[IO[bytes]]]) -> Slice:
    def stored() -> np.ndarray:
        from pydicom import pixels

        with opened() as file, dicom.blaming(dicom.BAD_PIXELS):
            return pixels.pixel_array(dicom.read_header(file, with_pixels=True))

    with opened() as file:
        header = dicom.read_header(file)
        with dicom.blaming("is a damaged DICOM file"):
            return Slice(header, 0, dicom.first(header, "InstanceNumber"), stored)


def _stack(slices: list[Slice], wanted: Wanted) -> Frames:
    header, remarks = slices[0].header, {remark for one in slices for remark in dicom.remarks_on(one.header)}
    check_size(len(slices), header.Rows, header.Columns)
    view = wanted.view
    with dicom.blaming(_GEOMETRY):
        placed = _by_position(slices)
    if placed:
        ordered, steps = placed
        if len(ordered) < len(slices):
            remarks |= {FIRST_VOLUME if len(slices) >= 2 * len(ordered) else REPEATED_SLICE, VIEWED}
        volume = Volume((len(ordered), header.Rows, header.Columns), steps, lambda k: ordered[k].values(view))
        block, count = frames_of(volume, wanted)
    else:
        if len({one.time for one in slices} - {None}) < len(slices):
            raise Refused("is a DICOM series with neither positions nor instance numbers to order it by")
        ordered, count = sorted(slices, key=lambda one: one.time or 0), len(slices)
        block = np.stack(list(wanted.read(lambda k: ordered[k].values(view), count, wanted.of(count)).values()))
    middle = ordered[len(ordered) // 2]  # one window for all, so that frames can be compared
    with dicom.blaming("is DICOM whose rescaling, window or palette is damaged"):
        pixels, more = (
            dicom.shown(Measured(block), middle.header, middle.index, view) if block.ndim == 3 else (block, [])
        )
    return Frames([Image.fromarray(frame) for frame in pixels], count, sorted({*remarks, *more}))


def _by_position(slices: list[Slice]) -> tuple[list[Slice], np.ndarray] | None:
    """One slice for each position, and `Volume.steps`. None if they are a sequence in time."""
    planes = [one.tag("PlaneOrientationSequence", "ImageOrientationPatient") for one in slices]
    if (plane := planes[0]) is None or any(other is None for other in planes):
        return None
    if not np.abs(np.array(planes) - plane).max() < 0.01:
        raise Refused("is a DICOM series whose slices are not parallel. Remove any scout view, or list them in order")
    normal = np.cross(plane[:3], plane[3:])
    found = [one.position(normal) for one in slices]
    if any(position is None for position in found):
        return None
    positions = np.array(found)
    heights = positions @ normal
    if not np.isfinite(heights).all():
        raise Refused(_GEOMETRY)
    order = np.argsort(heights)
    rises, thicknesses = np.diff(heights[order]), np.array([one.thickness() for one in slices])
    usual = min(np.percentile(rises, 75), thicknesses.min() or 1) if len(rises) else 0
    levels = np.split(order, 1 + np.flatnonzero(rises > max(SAME_PLACE, SAME_SLICE * usual)))
    if len(levels) == 1:
        return None
    kept = [min(level, key=lambda k: slices[k].time or 0) for level in levels]
    gaps = np.diff(heights[kept])
    if _has_missing_slices(gaps, thicknesses[kept]):
        raise Refused(
            f"is a DICOM series with missing slices: its gaps run from {gaps.min():.3g} to {gaps.max():.3g} mm"
        )
    spacing = slices[0].tag("PixelMeasuresSequence", "PixelSpacing")
    rows, columns = (1, 1) if spacing is None else spacing
    steps = [(positions[kept[-1]] - positions[kept[0]]) / len(gaps), plane[3:] * rows, plane[:3] * columns]
    return [slices[k] for k in kept], np.array(steps)


def _has_missing_slices(gaps: np.ndarray, thicknesses: np.ndarray) -> bool:
    """A head is often scanned in thin slices below and thick ones above."""
    below, above = thicknesses[:-1], thicknesses[1:]
    usual = {one: median_low(gaps[(below == one) & (above == one)].tolist() or [one]) for one in set(thicknesses)}
    return any(gap > WIDEST_GAP * max(usual[a], usual[b]) for gap, a, b in zip(gaps, below, above, strict=True))
