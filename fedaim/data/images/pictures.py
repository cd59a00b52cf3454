"""What the Python API takes for an image."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from fedaim.data.containers.archives import is_hidden
from fedaim.data.containers.stored import InMemory, OnDisk, Stored, why
from fedaim.data.images import stills
from fedaim.data.images.decoding import BLANK, Frames, Refused, Wanted, is_blank
from fedaim.data.images.files import is_image, list_images
from fedaim.data.images.frames import read_frames
from fedaim.data.images.rasters import Raster, bands_to_show
from fedaim.data.images.several import by_folder, frames_among, of_folder
from fedaim.data.images.upright import upright_rgb
from fedaim.data.limits import MAX_IMAGE_BYTES, MAX_SIDE
from fedaim.errors import FedaimError
from fedaim.settings.view import DEFAULT_VIEW, View

One = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | np.ndarray | Image.Image
Picture = One | Sequence[One]  # a list is one sample of several images, in order
_Content = Stored | Image.Image | np.ndarray | list["_Content"]
_UNNAMED = "The image"


@dataclass
class Source:
    """A sample that can be read more than once."""

    content: _Content
    view: View
    remarks: set[str] = field(default_factory=set)  # from each reading so far

    @property
    def name(self) -> str:
        return str(self.content.label) if isinstance(self.content, Stored) else _UNNAMED


def as_source(picture: Picture | Stored, view: View = DEFAULT_VIEW) -> Source:
    return Source(_content(picture), view)


def frames_in(source: Source, most: int) -> Frames:
    try:
        found = _frames(source.content, most, source.view)
    except Refused as error:
        raise FedaimError(f"{_UNNAMED} {error}.") from None
    source.remarks |= {*found.remarks, *[BLANK] * is_blank(found.pictures)}
    return found


def _frames(content: _Content, most: int, view: View) -> Frames:
    if isinstance(content, Stored):
        return read_frames(content, Wanted(most, view=view))
    if isinstance(content, Image.Image):
        return stills.frames_of(content, Wanted(most, MAX_SIDE, view=view))
    if isinstance(content, np.ndarray):
        return _from_array(content, most, view)
    parts = [_frames(content[place], max(1, most // len(content)), view) for place in Wanted(most).of(len(content))]
    length = len(content) + sum(part.length - 1 for part in parts)
    pictures = [picture for part in parts for picture in part.pictures]
    return Frames(pictures, length, [remark for part in parts for remark in part.remarks])


def _content(picture: Picture | Stored) -> _Content:
    if isinstance(picture, str | os.PathLike):
        return at_path(Path(picture))
    if isinstance(picture, list | tuple | np.ndarray) and not len(picture):
        raise FedaimError("The list of a sample's images is empty. Give one or more.")
    if isinstance(picture, list | tuple):
        return list(map(_content, picture))
    if isinstance(picture, Stored | Image.Image | np.ndarray):
        return picture
    try:
        content = picture.read(MAX_IMAGE_BYTES + 1) if hasattr(picture, "read") else picture
    except (OSError, ValueError) as error:
        raise FedaimError(f"The image's file cannot be read ({why(error)}). Open it with the mode 'rb'.") from None
    if not isinstance(content, bytes | bytearray | memoryview):
        raise FedaimError(
            "Give an image as a path, bytes, a file opened with the mode 'rb', a NumPy array or a Pillow image."
        )
    return InMemory(Path(_UNNAMED), content=bytes(content))


def at_path(path: Path) -> Stored:
    """A file, a folder's series or frames, or a study's series."""
    names = [file.name for file in path.iterdir()] if path.is_dir() else []
    if names := frames_among([name for name in names if not is_hidden(name) and is_image(path, name)]):
        return of_folder(path, "", [OnDisk(path / name) for name in names])
    series = by_folder(f"./{name}" for name in list_images(path)).get(".")
    return of_folder(path, "", [at_path(path / name) for name in series]) if series else OnDisk(path)


def _from_array(array: np.ndarray, most: int, view: View) -> Frames:
    """(rows, columns[, bands]), or several frames of (rows, columns, bands)."""
    frames = array if array.ndim == 4 else array.reshape(1, *array.shape, *[1] * (array.ndim == 2))
    has_bands = frames.ndim == 4 and view.bands is not None and frames.shape[-1] >= max(view.bands)
    if not array.size or frames.ndim != 4 or not (has_bands or frames.shape[-1] in (1, 3, 4)):
        raise FedaimError(
            f"The image's array has the shape {array.shape}. Give (height, width), or (height, width, 3) for RGB."
        )
    block = frames[Wanted(most).of(len(frames))]
    if has_bands or _is_measured(block, view):
        bands = bands_to_show(block.shape[-1], view if has_bands else DEFAULT_VIEW)
        pictures, remarks = Raster(block[..., bands]).pictures(view)
    else:
        pictures, remarks = list(map(_as_it_is, block)), []
    return Frames(list(map(upright_rgb, pictures)), len(frames), remarks)


def _is_measured(block: np.ndarray, view: View) -> bool:
    """As a scanner's or a satellite's file holds them. Colours below 0 were normalised for another model."""
    if view.is_earlier or block.dtype.kind not in "iuf" or block.dtype == np.uint8 or not np.isfinite(block).any():
        return False
    is_of_file = block.dtype.kind in "iu" and block.dtype.itemsize <= 2
    return is_of_file or (block.shape[-1] == 1 and bool(view.window or not 0 <= block.min() <= block.max() <= 255))


def _as_it_is(array: np.ndarray) -> Image.Image:
    array = array[..., 0] if array.shape[2] == 1 else array
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all() or array.min() < 0:
        raise FedaimError("The image's array must hold finite numbers from 0 up. Scale it from 0 to 255.")
    if array.dtype.kind in "bf" and array.max() <= 1:
        array = array * 255.0
    if array.max() <= 255:
        return Image.fromarray(np.rint(array).astype(np.uint8))
    if array.ndim == 3:
        raise FedaimError("The image's array holds colours above 255. Scale it from 0 to 255, or from 0.0 to 1.0.")
    return Image.fromarray(array.astype(np.float32))
