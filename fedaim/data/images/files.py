"""Lists the files in a folder, and tells the images among them."""

import os
import re
from pathlib import Path

from fedaim.data.containers.archives import is_hidden
from fedaim.data.images import dicom

_COMMON_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")
_MASTER_SUFFIXES = (".jp2", ".j2k", ".pgm", ".ppm")  # often kept beside a copy in a commoner format
PICTURE_SUFFIXES = (*_COMMON_SUFFIXES, ".heic", ".heif", *_MASTER_SUFFIXES)
DICOM_SUFFIXES = (".dcm", ".dcm.gz", ".dicom", ".dic", ".ima")
VOLUME_SUFFIXES = (".mha", ".mhd", ".nrrd", ".nhdr", ".hdr")  # their voxels may be in a second file
_SCAN_SUFFIXES = (*DICOM_SUFFIXES, ".nii", ".nii.gz", *VOLUME_SUFFIXES)
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ogv", ".flv", ".wmv", ".ts")
IMAGE_SUFFIXES = (*PICTURE_SUFFIXES, *_SCAN_SUFFIXES, *VIDEO_SUFFIXES)
NOT_UTF8 = "has a name that is not UTF-8. Rename it"
_NEVER_IMAGES = ("dicomdir", "readme", "license", "licence", "version", "lockfile")


def list_files(folder: Path) -> list[str]:
    """Sorted POSIX paths inside `folder`, hidden files aside."""
    found, visited = [], set()
    for parent, children, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(child for child in children if not is_hidden(child))
        inside = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        found += [inside + name for name in files if not is_hidden(name)]
    return sorted(found)


def list_images(folder: Path) -> list[str]:
    return [name for name in list_files(folder) if is_image(folder, name)]


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def may_be_image(name: str) -> bool:
    """By name alone. Scanners write files with no suffix, or named by numbers with dots between them."""
    last = name.rpartition("/")[2].lower()
    return has_image_suffix(last) or (
        ("." not in last or last.rpartition(".")[2].isdecimal()) and last not in _NEVER_IMAGES
    )


def is_image(folder: Path, name: str) -> bool:
    """By its suffix or, if it has none, by its first bytes."""
    if name.lower().endswith(_MASTER_SUFFIXES):  # it gives way to its copy, unless it is named in full
        return not any((folder / name).with_suffix(suffix).exists() for suffix in _COMMON_SUFFIXES)
    if has_image_suffix(name) or not may_be_image(name):
        return has_image_suffix(name)
    try:
        if not (folder / name).is_file():
            return False
        with (folder / name).open("rb") as file:
            head = file.read(dicom.HEAD_LENGTH)
    except OSError:
        return False
    return dicom.is_dicom(head) or head.startswith((b"\xff\xd8\xff", b"\x89PNG"))


def without_suffix(name: str) -> str:
    return name.removesuffix(".gz").rpartition(".")[0] if has_image_suffix(name) else name


def is_utf8(name: str) -> bool:
    """Python gives the bytes of a file's name that are not UTF-8 as lone surrogates."""
    return name.isascii() or not re.search("[\ud800-\udfff]", name)


def printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")
