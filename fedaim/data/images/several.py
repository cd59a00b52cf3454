"""A sample that lies in several files, and how annotations and commands write a list of images."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

from fedaim.data.containers.stored import Stored
from fedaim.data.images.files import has_image_suffix

JOIN = " | "  # between the images of a list, in its name


@dataclass(frozen=True, slots=True)
class Several(Stored):
    parts: tuple[Stored, ...] = ()
    is_series: bool = False  # the files of a DICOM series, in no order. Otherwise a list, in order

    def open(self, limit: int) -> IO[bytes]:
        raise OSError("it is several files")

    def fetched(self) -> Stored:
        return self


def listed_in(written: str, exists: Callable[[str], bool]) -> list[str]:
    """The images that a text names. A comma, say, separates only if all that it separates looks like an image."""
    if JOIN in written:
        return written.split(JOIN)
    for separator in (r"[|;,\n]", r"\s") if re.search(r"[|;,\s]", written) else ():
        parts = [part.strip() for part in re.split(separator, re.sub(r"^\[(.*)\]$", r"\1", written)) if part.strip()]
        if len(parts) > 1 and all(has_image_suffix(part) or (separator != r"\s" and exists(part)) for part in parts):
            return parts
    return [written]
