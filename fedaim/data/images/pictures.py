"""What the Python API takes for an image."""

import os
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from fedaim.data.containers.stored import InMemory, why
from fedaim.data.images.loading import load_image
from fedaim.data.images.upright import upright_rgb
from fedaim.data.limits import MAX_IMAGE_BYTES
from fedaim.errors import FedaimError

Picture = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | np.ndarray | Image.Image


def as_image(picture: Picture) -> Image.Image:
    if isinstance(picture, str | os.PathLike):
        return load_image(Path(picture))
    if isinstance(picture, Image.Image):
        return upright_rgb(picture)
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
    return load_image(InMemory(Path("The image"), content=bytes(content)))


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
