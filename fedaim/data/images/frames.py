"""A sample's frames, whatever holds them: a picture, a list, a folder, a DICOM file, a volume or a video."""

import gzip
import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

from fedaim.data.containers.stored import OnDisk, Stored, TooLarge, stamp
from fedaim.data.images import dicom, dicom_stacks, itk, nifti, video
from fedaim.data.images.decoding import FOLDER_OF_FRAMES, ORDINARY, Frames, Refused, Wanted
from fedaim.data.images.files import VOLUME_SUFFIXES
from fedaim.data.images.loading import UnreadableImage, decode, digest_of, gunzipped, opened
from fedaim.data.images.several import Segment, Several
from fedaim.data.limits import MAX_IMAGE_BYTES, MAX_SAMPLE_FILES, MAX_VOLUME_BYTES


def read_frames(stored: Stored, wanted: Wanted) -> Frames:
    """Upright RGB."""
    if not isinstance(stored, Several):
        with _opened(stored) as file:
            return _decode(file, stored, wanted)
    if isinstance(stored, Segment):
        with _opened(stored.parts[0]) as file:
            if not (container := video.container_of(_head(file))):
                raise Refused('has a start and an end, but is no video. Set columns = { start = "" } to use all of it')
            return _finished(video.read(file, container, wanted, stored.span), wanted)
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
            own = digest_of(file)
            if voxels := voxel_file_of(stored):
                with OnDisk(voxels).open(MAX_VOLUME_BYTES) as second:
                    own = hashlib.sha256(f"{own} {digest_of(second)}".encode()).hexdigest()
        return own, []
    if isinstance(stored, Segment):
        own = _video_digest(stored.parts[0], stamp(stored.parts[0].path))
        return hashlib.sha256(f"{own} {stored.span}".encode()).hexdigest(), [own]
    parts = list(map(digests_of, stored.parts))
    each = sorted(digest for digest, _ in parts) if stored.is_series else [digest for digest, _ in parts]
    whole = hashlib.sha256(" ".join([str(stored.is_series), *each]).encode()).hexdigest()
    return parts[0] if len(parts) == 1 else (whole, [one for digest, files in parts for one in files or [digest]])


@lru_cache(maxsize=16)
def _video_digest(stored: Stored, _: tuple[int, ...]) -> str:
    """A long video may have hundreds of segments."""
    return digests_of(stored)[0]


def voxel_file_of(stored: Stored) -> Path | None:
    """The second file of a volume whose header is a file of its own."""
    if not (isinstance(stored, OnDisk) and stored.path.name.lower().endswith(VOLUME_SUFFIXES)):
        return None
    with opened(stored, MAX_VOLUME_BYTES) as file:
        return _voxel_file(file, stored)


def _voxel_file(file: IO[bytes], stored: Stored) -> Path | None:
    """Only a file right beside the header: a header could name any file on this machine."""
    head, path = _head(file), stored.label
    if nifti.is_header_alone(head):
        kind, name = "NIfTI", path.stem + (".IMG" if path.suffix.isupper() else ".img")
    elif (kind := itk.format_of(head) or "") and (named := itk.data_file_in(file)):
        name = named
    else:
        return None
    is_in_place = isinstance(stored, OnDisk) and path.name.lower().endswith(VOLUME_SUFFIXES)
    is_plain = not (name.startswith("LIST") or set(name) & set("/\\%\0"))
    voxels = path.parent / name
    if not (is_in_place and is_plain and voxels.is_file() and voxels.resolve().parent == path.resolve().parent):
        raise Refused(
            f"is a {kind} header whose voxels are not in one file beside it, on disk. "
            "Put that file there, or convert the volume to .nii.gz"
        )
    return voxels


@contextmanager
def _opened(stored: Stored) -> Iterator[IO[bytes]]:
    """What is read a frame at a time may be larger than a picture."""
    with opened(stored, MAX_VOLUME_BYTES if isinstance(stored, OnDisk) else MAX_IMAGE_BYTES) as file:
        if isinstance(stored, OnDisk) and stored.path.stat().st_size > MAX_IMAGE_BYTES:
            head = _head(file)
            is_streamed = nifti.is_nifti(_unzipped_head(file, head)) or video.container_of(head) or itk.format_of(head)
            if not (is_streamed or (dicom.is_dicom(head) and dicom.frame_count(dicom.read_header(file)) > 1)):
                raise TooLarge(MAX_IMAGE_BYTES)
            file.seek(0)
        yield file


def _head(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(nifti.HEAD_LENGTH)
    file.seek(0)
    return head


def _size(file: IO[bytes]) -> int:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    return size


def _unzipped_head(file: IO[bytes], head: bytes) -> bytes:
    if head.startswith(b"\x1f\x8b"):
        head = gzip.GzipFile(fileobj=file, mode="rb").read(nifti.HEAD_LENGTH)
        file.seek(0)
    return head


def _decode(file: IO[bytes], stored: Stored, wanted: Wanted) -> Frames:
    head = _head(file)
    inner = _unzipped_head(file, head)
    if nifti.is_nifti(inner):
        source: Any = file if inner is head else gzip.GzipFile(fileobj=file, mode="rb")
        found = nifti.read(source, inner, _size(file), wanted)
    elif nifti.is_header_alone(head) and (second := _voxel_file(file, stored)):
        with OnDisk(second).open(MAX_VOLUME_BYTES) as voxels:
            found = nifti.read(file, head, _size(voxels), wanted, voxels)
    elif kind := itk.format_of(head):
        second = _voxel_file(file, stored)
        path = stored.path if isinstance(stored, OnDisk) and stored.path.suffix.lower() in VOLUME_SUFFIXES else None
        found = itk.read(file, kind, path, second.stat().st_size if second else _size(file), wanted)
    elif container := video.container_of(head):
        found = video.read(file, container, wanted)
    else:
        file = gunzipped(file) if inner is not head else file
        if not dicom.is_dicom(inner) or dicom.frame_count(header := dicom.read_header(file)) == 1:
            file.seek(0)
            return decode(file, wanted)
        found = dicom_stacks.read_file(file, header, wanted)
    return _finished(found, wanted)


def _finished(found: Frames, wanted: Wanted) -> Frames:
    return Frames(list(map(wanted.shrunk, found.pictures)), found.length, found.remarks)


def _series(stored: Several, wanted: Wanted) -> Frames:
    @contextmanager
    def slice_file(part: Stored) -> Iterator[IO[bytes]]:
        with opened(part) as file:
            head = _head(file)
            if head and not dicom.is_dicom(_unzipped_head(file, head)):
                raise Refused("is not DICOM. A folder is one sample if it holds only slices or only pictures")
            yield gunzipped(file) if head.startswith(b"\x1f\x8b") else file

    found = dicom_stacks.read_series([partial(slice_file, part) for part in stored.parts], wanted)
    if isinstance(found, list):
        return _list(Several(stored.path, stored.member, parts=tuple(stored.parts[k] for k in found)), wanted)
    return _finished(found, wanted)


def _list(stored: Several, wanted: Wanted) -> Frames:
    """Its images have equal shares of the frames."""
    count, each = len(stored.parts), replace(wanted, most=max(1, wanted.most // len(stored.parts)))
    pictures, length, remarks, chosen = [], 0, {FOLDER_OF_FRAMES} if stored.is_folder else set(), set(wanted.of(count))
    for place, part in enumerate(stored.parts):
        if place in chosen or wanted.checks_all:
            found = read_frames(part, each)
            pictures += found.pictures * (place in chosen)
            length, remarks = length + found.length - 1, remarks | set(found.remarks)
    return Frames(pictures, count + length, sorted(remarks - {ORDINARY}))
