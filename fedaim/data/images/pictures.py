"""What the Python API takes for an image."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from fedaim.data.containers.archives import is_hidden
from fedaim.data.containers.stored import InMemory, OnDisk, Stored, why
from fedaim.data.images.decoding import Frames, Wanted
from fedaim.data.images.files import is_image
from fedaim.data.images.frames import read_frames
from fedaim.data.images.several import Several
from fedaim.data.images.upright import upright_rgb
from fedaim.data.limits import MAX_IMAGE_BYTES
from fedaim.errors import FedaimError

One = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | np.ndarray | Image.Image
Picture = One | Sequence[One]  # a list is one sample of several images, in order
Source = Stored | Image.Image | list["Source"]  # can be read more than once


def frames_in(source: Source, most: int) -> Frames:
    if isinstance(source, Stored):
        return read_frames(source, Wanted(most))
    if isinstance(source, Image.Image):
        return Frames([source], 1, [])
    parts = [frames_in(source[place], max(1, most // len(source))) for place in Wanted(most).of(len(source))]
    length = len(source) + sum(part.length - 1 for part in parts)
    return Frames([picture for part in parts for picture in part.pictures], length, [])


def as_source(picture: Picture | Stored) -> Source:
    if isinstance(picture, Stored):
        return picture
    if isinstance(picture, str | os.PathLike):
        return at_path(Path(picture))
    if isinstance(picture, Image.Image):
        return upright_rgb(picture)
    if isinstance(picture, list | tuple) or (isinstance(picture, np.ndarray) and picture.ndim == 4):
        if not len(picture):
            raise FedaimError("The list of a sample's images is empty. Give one or more.")
        return list(map(as_source, picture))
    if isinstance(picture, np.ndarray):
        return upright_rgb(_from_array(picture))
    try:
        content = picture.read(MAX_IMAGE_BYTES + 1) if hasattr(picture, "read") else picture
    except (OSError, ValueError) as error:
        raise FedaimError(f"The image's file cannot be read ({why(error)}). Open it with the mode 'rb'.") from None
    if not isinstance(content, bytes | bytearray | memoryview):
        raise FedaimError(
            "Give an image as a path, bytes, a file opened with the mode 'rb', a NumPy array or a Pillow image."
        )
    return InMemory(Path("The image"), content=bytes(content))


def at_path(path: Path) -> Stored:
    """A file, or a folder's series."""
    names = sorted(file.name for file in path.iterdir()) if path.is_dir() else []
    parts = tuple(OnDisk(path / name) for name in names if not is_hidden(name) and is_image(path, name))
    return Several(path, parts=parts, is_series=True) if parts else OnDisk(path)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise FedaimError(
            f"The image's array has the shape {array.shape}. Give (height, width), or (height, width, 3) for RGB."
        )
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all() or array.min() < 0:
        raise FedaimError("The image's array must hold finite numbers from 0 up. Scale it from 0 to 255.")
    if array.dtype.kind in "bf" and array.max() <= 1:
        array = array * 255.0
    if array.max() <= 255:
        return Image.fromarray(np.rint(array).astype(np.uint8))
    if array.ndim == 3:
        raise FedaimError("The image's array holds colours above 255. Scale it from 0 to 255, or from 0.0 to 1.0.")
    return Image.fromarray(array.astype(np.float32))
