"""TIFF files that are more than one plain picture, through tifffile: measurements, bands, no-data and stacks."""

import logging
import math
from typing import IO, Any

import numpy as np

from fedaim.data.images.decoding import FIRST_VOLUME, LARGE_PIXELS, SEVERAL_FRAMES, Frames, Refused, Wanted, turn_for
from fedaim.data.images.rasters import Raster, bands_to_show, is_mask
from fedaim.data.images.upright import upright_rgb
from fedaim.data.limits import MAX_FRAMES, MAX_IMAGE_BYTES, MAX_PIXELS, MAX_SIDE, MAX_VOLUME_BYTES

_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _YCBCR = 0, 1, 2, 6
_JPEG = 7  # tifffile gives its YCbCr as RGB
_THUMBNAIL_OR_MASK = 0b101  # bits of NewSubfileType
_MOST_BANDS_LAST = 16
logging.getLogger("tifffile").disabled = True  # it reports each odd tag, and names no file


def is_tiff(head: bytes) -> bool:
    return head[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def read(file: IO[bytes], wanted: Wanted, even_if_plain: bool = False) -> Frames | None:
    """None for a plain picture, which Pillow reads."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file, name="image.tif", _multifile=False) as tiff:
        if not tiff.pages:
            raise Refused("is TIFF that is damaged or cut short")
        pages, remarks = _pages(tiff, wanted)
        first = pages[0][0].keyframe
        is_ours = first.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB) and first.bitspersample >= 8
        if not (is_ours or (first.photometric, first.compression) == (_YCBCR, _JPEG)):
            return None
        colours, count = 1 if first.photometric < _RGB else 3, first.samplesperpixel * len(pages[0])
        is_marked_alpha = count == colours + 1 and any(first.extrasamples)
        is_alpha = is_marked_alpha and not first.is_geotiff  # map makers mark infrared so
        no_data = first.tags.valueof("GDAL_NODATA")
        is_plain = first.dtype == np.uint8 and (count == colours or is_alpha) and no_data is None
        if is_plain and len(pages) == 1 and first is tiff.pages.first and not (wanted.view.bands or even_if_plain):
            return None
        _check_size(first)
        with turn_for(first.size):
            if _has_bands_last(series := _series(tiff)[0]):
                whole = series.asarray()
                pages, count, is_alpha = pages[:1], whole.shape[-1], False
                bands = bands_to_show(count, wanted.view)
                block, alpha = whole[None, ..., bands], None
            else:
                bands = bands_to_show(count - is_alpha, wanted.view)
                may_be_alpha = is_alpha or (count == colours + 1 and colours == 3 and count - 1 not in bands)
                taken = bands + [count - 1] * may_be_alpha
                found = wanted.read(lambda k: _bands(pages[k], taken), len(pages), wanted.of(len(pages)))
                block, alpha = np.stack([*found.values()]) if len(found) > 1 else found.popitem()[1][None], None
                if may_be_alpha:
                    block, alpha = block[..., :-1], block[..., -1]
                    alpha = alpha if is_alpha or is_mask(alpha) else None
            fills = [] if no_data is None else [float(no_data.replace(",", "."))]
            has_more = count > len(bands) + (alpha is not None)
            raster = Raster(block, alpha, fills, first.photometric == _MIN_IS_WHITE, has_more)
            pictures, more = raster.pictures(wanted.view)
            turn = first.tags.valueof("Orientation")
            return Frames([upright_rgb(one, wanted.side, turn) for one in pictures], len(pages), remarks + more)


def _series(tiff: Any) -> list[Any]:
    """Some scanners and cameras write the thumbnail first."""
    return sorted(tiff.series, key=lambda series: bool(series.keyframe.subfiletype & _THUMBNAIL_OR_MASK))


def _pages(tiff: Any, wanted: Wanted) -> tuple[list[list[Any]], list[str]]:
    """For each frame, the pages that hold its bands. Thumbnails, masks and the levels of a pyramid are none."""
    first, *others = _series(tiff)
    alike = [one for one in others if (one.shape, one.dtype) == (first.shape, first.dtype) and len(one) == 1]
    pages = [page for series in (first, *alike) for page in series.pages]
    if len(pages) > MAX_FRAMES:
        raise Refused(f"has over {MAX_FRAMES:,} frames")
    if any(page is None for page in pages):
        raise Refused("is TIFF with pages that are missing, or in other files")
    remarks = [SEVERAL_FRAMES] * any(
        one not in alike and not one.keyframe.subfiletype & _THUMBNAIL_OR_MASK for one in others
    )
    axes = first.axes[: first.ndim - first.keyframe.ndim] if len(first) > 1 else "I"
    grid = np.arange(len(pages)).reshape(first.shape[: len(axes)] if len(first) > 1 else -1)
    if "C" in axes or (wanted.view.bands and first.keyframe.samplesperpixel == 1):
        grid = np.moveaxis(grid, axes.find("C"), -1)
    else:
        grid = grid[..., None]
    volumes = grid.reshape(-1, *np.atleast_2d(grid).shape[-2:])
    return [[pages[k] for k in frame] for frame in volumes[0]], remarks + [FIRST_VOLUME] * (len(volumes) > 1)


def _has_bands_last(series: Any) -> bool:
    """Given (rows, columns, bands) and no more, tifffile writes each row as a page."""
    is_narrow = series.ndim == 3 and series.shape[2] <= _MOST_BANDS_LAST < min(series.shape[:2])
    return series.kind == "shaped" and series.axes == "QYX" and is_narrow and series.nbytes <= MAX_IMAGE_BYTES


def _check_size(page: Any) -> None:
    if page.dtype is None or page.dtype.kind not in "uif" or page.imagedepth > 1:
        raise Refused("is TIFF that holds no image of real numbers")
    if page.imagelength * page.imagewidth > MAX_PIXELS:
        raise Refused(f"has over {MAX_PIXELS // 10**6} million pixels")
    if max(page.imagelength, page.imagewidth) > MAX_SIDE:
        raise Refused(f"has a side of over {MAX_SIDE:,} pixels")
    if page.nbytes > MAX_VOLUME_BYTES or math.prod(page.chunks) * page.dtype.itemsize > MAX_IMAGE_BYTES:
        raise Refused(f"is TIFF of over {MAX_VOLUME_BYTES // 10**9} GB, or {MAX_IMAGE_BYTES // 10**6} MB in a strip")


def _bands(pages: list[Any], bands: list[int]) -> np.ndarray:
    """(rows, columns, bands), read strip by strip. Of a very large scene, every few pixels are kept."""
    first = pages[0].keyframe
    height, width, each = first.imagelength, first.imagewidth, first.samplesperpixel
    step = max(1, math.isqrt(height * width // LARGE_PIXELS))
    result = np.full((-(-height // step), -(-width // step), len(bands)), first.nodata, first.dtype)
    for number in sorted({band // each for band in bands}):
        page = pages[number]
        if max(np.add(page.dataoffsets, page.databytecounts)) > page.parent.filehandle.size:
            raise Refused("is TIFF that is damaged or cut short")
        for strip, (plane, _, top, left, _), _ in page.segments(maxworkers=1, buffersize=2**24):
            if strip is None:  # a sparse file leaves out what is all no-data
                continue
            part = strip[0, -top % step : height - top : step, -left % step : width - left : step]
            row, column, start = -(-top // step), -(-left // step), number * each + plane
            for place, band in enumerate(bands):
                if start <= band < start + part.shape[2]:
                    result[row : row + part.shape[0], column : column + part.shape[1], place] = part[..., band - start]
    return result
