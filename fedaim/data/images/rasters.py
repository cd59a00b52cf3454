"""Pictures from arrays of any type and any number of bands, as TIFF files, 16-bit PNG files and NumPy hold them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fedaim.data.images.decoding import MORE_BANDS, VIEWED, Refused
from fedaim.data.images.values import Measured, to_pixels, without
from fedaim.settings.view import View


def bands_to_show(count: int, view: View) -> list[int]:
    """From 0. One is grey, and three are red, green and blue."""
    if view.bands and max(view.bands) > count:
        raise Refused(f"has {count} band{'s' * (count > 1)}, but `bands` asks for band {max(view.bands)}")
    return [band - 1 for band in view.bands] if view.bands else [0, 1, 2] if count > 2 else [0]


@dataclass(frozen=True)
class Raster:
    block: np.ndarray  # (frames, rows, columns, the 1 or 3 bands to show)
    alpha: np.ndarray | None = None  # (frames, rows, columns)
    fills: Sequence[float] = ()  # stored values that mean no data
    is_inverse: bool = False
    has_more_bands: bool = False

    def pictures(self, view: View) -> tuple[list[Image.Image], list[str]]:
        block, is_picture = self.block, self.block.dtype == np.uint8
        if self.fills and is_picture:  # one colour alone may well have that value
            block = np.where(np.isin(block, self.fills).all(-1, keepdims=True), np.uint8(255 * self.is_inverse), block)
        if self.alpha is not None and not is_picture and not self.alpha.all():
            block = np.where(self.alpha[..., None] == 0, np.float32(np.nan), block)
        measure = without(self.fills) if self.fills and not is_picture else np.asarray
        pixels, remarks = to_pixels(Measured(block, measure, None, is_picture, self.is_inverse), view)
        pictures = [Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame) for frame in pixels]
        for picture, alpha in zip(pictures, () if self.alpha is None else self.alpha, strict=False):
            picture.putalpha(Image.fromarray((alpha * np.float32(255 / opaque(alpha))).round().astype(np.uint8)))
        return pictures, [*remarks, VIEWED, *[MORE_BANDS] * (self.has_more_bands and not view.bands)]


def is_mask(band: np.ndarray) -> bool:
    return bool(band.any() and np.isin(band, (0, opaque(band))).all())


def opaque(alpha: np.ndarray) -> float:
    return (
        np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" and alpha.max() > 255 else 255 if alpha.max() > 1 else 1
    )


def with_alpha_last(array: np.ndarray) -> Raster:
    """From (rows, columns[, 1 to 4 channels]), as PNG files and Pillow have them."""
    block = array.reshape(1, *array.shape[:2], -1)
    return Raster(block) if block.shape[-1] % 2 else Raster(block[..., :-1], block[..., -1])
