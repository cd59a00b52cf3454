"""A sample that lies in several files or in a part of one, and how annotations and commands write those."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fedaim.data.containers.stored import Stored
from fedaim.data.images.files import DICOM_SUFFIXES, PICTURE_SUFFIXES, has_image_suffix
from fedaim.data.split_names import split_named

JOIN = " | "  # between the images of a list, in its name
_SEGMENT = re.compile(r"(.+)#t=(\d{1,9}(?:\.\d+)?),(\d{1,9}(?:\.\d+)?)")  # as addresses on the web have it


@dataclass(frozen=True, slots=True)
class Several(Stored):
    parts: tuple[Stored, ...] = ()
    is_series: bool = False  # the files of a DICOM series, in no order. Otherwise a list, in order
    is_folder: bool = False

    def open(self, limit: int) -> IO[bytes]:
        raise OSError("it is several files")

    def fetched(self) -> Stored:
        return self


@dataclass(frozen=True, slots=True)
class Segment(Several):
    """Of the one video in `parts`."""

    span: tuple[float, float] = (0, 0)  # in seconds


def segment_name(video: str, start: float, end: float) -> str:
    return f"{video}#t=" + ",".join(f"{time:.3f}".rstrip("0").rstrip(".") for time in (start, end))


def apart_from_span(name: str) -> tuple[str, tuple[float, float] | None]:
    match = _SEGMENT.fullmatch(name) if "#t=" in name else None
    return (match[1], (float(match[2]), float(match[3]))) if match else (name, None)


def by_folder(images: Iterable[str]) -> dict[str, list[str]]:
    """Each folder's slices or frames. A folder of DICOM series and nothing else is a study, whose parts they are."""
    inside, studies = defaultdict(list), defaultdict(list)
    for image in images:
        if "/" in image:
            inside[image.rpartition("/")[0]].append(image)
    found = {folder: frames_among(names) for folder, names in inside.items()}
    for folder in sorted(found, key=_by_numbers):
        above, _, own = folder.rpartition("/")
        if above and above not in found and not (split_named(own) or split_named(above.rpartition("/")[2])):
            studies[above].append(folder)
    return found | {at: parts for at, parts in studies.items() if all(_is_dicom(found[part][0]) for part in parts)}


def _is_dicom(name: str) -> bool:
    return name.lower().endswith(DICOM_SUFFIXES) or not has_image_suffix(name)


def frames_among(names: Iterable[str]) -> list[str]:
    """Of a folder's images, with frame_2 before frame_10. A picture beside a DICOM series is only its thumbnail."""
    ordered = sorted(names, key=_by_numbers)
    scans = [name for name in ordered if not name.lower().endswith(PICTURE_SUFFIXES)]
    return scans if 2 * len(scans) >= len(ordered) else ordered


def _by_numbers(name: str) -> tuple[list[str | int], str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name.casefold()))], name


def of_folder(path: Path, member: str, parts: Sequence[Stored]) -> Several:
    if any(isinstance(part, Several) for part in parts):
        return Several(path, member, parts=tuple(parts))
    are_pictures = len(parts) > 1 and all(part.label.name.lower().endswith(PICTURE_SUFFIXES) for part in parts)
    return Several(path, member, parts=tuple(parts), is_series=not are_pictures, is_folder=True)


def listed_in(written: str, exists: Callable[[str], bool]) -> list[str]:
    """The images that a text names. A comma, say, separates only if all that it separates looks like an image."""
    if JOIN in written:
        return written.split(JOIN)
    for separator in (r"[|;,\n]", r"\s") if re.search(r"[|;,\s]", written) else ():
        parts = [part.strip() for part in re.split(separator, re.sub(r"^\[(.*)\]$", r"\1", written)) if part.strip()]
        if len(parts) > 1 and all(has_image_suffix(part) or (separator != r"\s" and exists(part)) for part in parts):
            return parts
    return [written]
