"""Turns a decoded picture of any mode and orientation into upright 8-bit RGB."""

import numpy as np
from PIL import ExifTags, Image

from fedaim.data.images.decoding import LARGE_PIXELS
from fedaim.data.images.values import white_for

_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_STRIP_PIXELS = 2_000_000
_MOST_REDUCTION = 128  # a strip has at least as many rows as are reduced to one


def upright_rgb(image: Image.Image, at_least: int | None = None, orientation: int | None = None) -> Image.Image:
    """Strip by strip, so that a large image is in memory once. No metadata comes along."""
    image.load()  # a TIFF file is turned as it loads
    orientation = orientation if orientation in _TURNS else orientation_of(image)
    width, height = image.size[::-1] if orientation > 4 else image.size
    factor = max(1, min(width, height) // at_least, int((width * height / LARGE_PIXELS) ** 0.5)) if at_least else 1
    factor = min(factor, _MOST_REDUCTION)
    rows = factor * max(1, _STRIP_PIXELS // (factor * max(1, width)))
    tops = range(0, height, rows)

    def strip(top: int) -> Image.Image:
        start, stop = top, min(top + rows, height)
        if orientation in (3, 4, 7, 8):
            start, stop = height - stop, height - start
        part = image.crop((start, 0, stop, width) if orientation > 4 else (0, start, width, stop))
        return part.transpose(_TURNS[orientation]) if orientation > 1 else part

    white = None
    if image.mode.startswith(("I", "F")):  # only in the earlier view, which scales them by their bit depth
        white = white_for(max(float(_grey(strip(top)).max()) for top in tops))
    result = Image.new("RGB", (-(-width // factor), -(-height // factor)))
    for top in tops:
        part = strip(top)
        if white:
            part = Image.fromarray((_grey(part) * (255 / white)).round().astype(np.uint8))
        if part.has_transparency_data:
            part = Image.alpha_composite(Image.new("RGBA", part.size, "white"), part.convert("RGBA"))
        result.paste(part.convert("RGB").reduce(factor), (0, top // factor))
    return result


def _grey(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image, dtype=np.float32)).clip(min=0)


def orientation_of(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        return int(orientation) if orientation in _TURNS else 1
    except Exception:  # damaged EXIF does not harm the pixels
        return 1
