"""A request's files as one sample, in memory."""

from collections.abc import Sequence
from pathlib import Path

from fedaim.data.containers.stored import InMemory, Stored
from fedaim.data.images import dicom
from fedaim.data.images.several import Several


def sample_of(contents: Sequence[bytes]) -> Stored:
    """Slices of a DICOM series may come in any order. Other files are views, in the order given.

    The files' own names are left out of every message, as they often name a patient.
    """
    if len(contents) == 1:
        return InMemory(Path("The image"), content=contents[0])
    parts = tuple(InMemory(Path(f"file {number}"), content=content) for number, content in enumerate(contents, 1))
    is_series = all(dicom.is_dicom(content[: dicom.HEAD_LENGTH]) for content in contents)
    return Several(Path("The sample"), parts=parts, is_series=is_series)
