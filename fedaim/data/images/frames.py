"""A sample's frames, whatever holds them: a picture, a list, a DICOM series or file, a NIfTI volume or a video."""

import gzip
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import IO, Any

from fedaim.data.containers.stored import OnDisk, Stored, TooLarge
from fedaim.data.images import dicom, dicom_stacks, nifti, video
from fedaim.data.images.decoding import NEWLY_READABLE, Frames, Refused, Wanted
from fedaim.data.images.loading import UnreadableImage, decode, digest_of, gunzipped, opened
from fedaim.data.images.several import Several
from fedaim.data.limits import MAX_IMAGE_BYTES, MAX_SAMPLE_FILES, MAX_VOLUME_BYTES


def read_frames(stored: Stored, wanted: Wanted) -> Frames:
    """Upright RGB."""
    if not isinstance(stored, Several):
        with _opened(stored) as file:
            return _decode(file, wanted)
    if len(stored.parts) > MAX_SAMPLE_FILES:
        raise UnreadableImage(stored.label, f"has over {MAX_SAMPLE_FILES:,} files")
    if len(stored.parts) == 1:
        return read_frames(stored.parts[0], wanted)
    try:
        return _series(stored, wanted) if stored.is_series else _list(stored, wanted)
    except Refused as error:
        raise UnreadableImage(stored.label, str(error)) from None
    except UnreadableImage as error:
        raise UnreadableImage(stored.label, f"has {error.name}, which {error.reason}") from None


def digests_of(stored: Stored) -> tuple[str, list[str]]:
    """Of the sample, and of each of its files if it has several. A series' does not depend on its files' names."""
    if not isinstance(stored, Several):
        with _opened(stored) as file:
            return digest_of(file), []
    parts = list(map(digests_of, stored.parts))
    own = sorted(digest for digest, _ in parts) if stored.is_series else [digest for digest, _ in parts]
    whole = hashlib.sha256(" ".join([str(stored.is_series), *own]).encode()).hexdigest()
    return parts[0] if len(parts) == 1 else (whole, [one for digest, files in parts for one in files or [digest]])


@contextmanager
def _opened(stored: Stored) -> Iterator[IO[bytes]]:
    """What is read a frame at a time may be larger than a picture."""
    with opened(stored, MAX_VOLUME_BYTES if isinstance(stored, OnDisk) else MAX_IMAGE_BYTES) as file:
        if isinstance(stored, OnDisk) and stored.path.stat().st_size > MAX_IMAGE_BYTES:
            head = _head(file)
            is_streamed = nifti.is_nifti(_unzipped_head(file, head)) or video.container_of(head)
            if not (is_streamed or (dicom.is_dicom(head) and dicom.frame_count(dicom.read_header(file)) > 1)):
                raise TooLarge(MAX_IMAGE_BYTES)
            file.seek(0)
        yield file


def _head(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(nifti.HEAD_LENGTH)
    file.seek(0)
    return head


def _unzipped_head(file: IO[bytes], head: bytes) -> bytes:
    if head.startswith(b"\x1f\x8b"):
        head = gzip.GzipFile(fileobj=file, mode="rb").read(nifti.HEAD_LENGTH)
        file.seek(0)
    return head


def _decode(file: IO[bytes], wanted: Wanted) -> Frames:
    head = _head(file)
    inner = _unzipped_head(file, head)
    if nifti.is_nifti(inner):
        source: Any = file if inner is head else gzip.GzipFile(fileobj=file, mode="rb")
        found = nifti.read(source, inner, wanted)
    elif container := video.container_of(head):
        found = video.read(file, container, wanted)
    else:
        file = gunzipped(file) if inner is not head else file
        if not dicom.is_dicom(inner) or dicom.frame_count(header := dicom.read_header(file)) == 1:
            file.seek(0)
            picture, remarks = decode(file, wanted.side)
            return Frames([picture], 1, remarks)
        found = dicom_stacks.read_file(file, header, wanted)
    return _finished(found, wanted)


def _finished(found: Frames, wanted: Wanted) -> Frames:
    return Frames(list(map(wanted.shrunk, found.pictures)), found.length, [*found.remarks, NEWLY_READABLE])


def _series(stored: Several, wanted: Wanted) -> Frames:
    @contextmanager
    def slice_file(part: Stored) -> Iterator[IO[bytes]]:
        with opened(part) as file:
            head = _head(file)
            if head and not dicom.is_dicom(_unzipped_head(file, head)):
                raise Refused("is not DICOM. Only a DICOM series has an order of its own: list other images in order")
            yield gunzipped(file) if head.startswith(b"\x1f\x8b") else file

    return _finished(dicom_stacks.read_series([partial(slice_file, part) for part in stored.parts], wanted), wanted)


def _list(stored: Several, wanted: Wanted) -> Frames:
    """Its images have equal shares of the frames."""
    count, each = len(stored.parts), replace(wanted, most=max(1, wanted.most // len(stored.parts)))
    pictures, length, remarks, chosen = [], 0, set[str](), set(wanted.of(count))
    for place, part in enumerate(stored.parts):
        if place in chosen or wanted.checks_all:
            found = read_frames(part, each)
            pictures += found.pictures * (place in chosen)
            length, remarks = length + found.length - 1, remarks | set(found.remarks)
    return Frames(pictures, count + length, sorted(remarks))
