"""Pictures and animations, through Pillow."""

import warnings
from itertools import accumulate
from typing import IO

import numpy as np
from PIL import Image, ImageSequence, PngImagePlugin

from fedaim.data.images.decoding import (
    ORDINARY,
    SEVERAL_FRAMES,
    VIEWED,
    Frames,
    Refused,
    Wanted,
    turn_for,
)
from fedaim.data.images.rasters import Raster, bands_to_show, is_mask, with_alpha_last
from fedaim.data.images.upright import orientation_of, upright_rgb
from fedaim.data.images.volumes import check_size
from fedaim.data.limits import MAX_FRAMES, MAX_IMAGE_BYTES, MAX_PIXELS, MAX_SIDE

# Told by content. Leaving out the rest keeps Pillow from starting Ghostscript on a renamed EPS file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "JPEG2000", "PPM")
_ANIMATED = ("PNG", "WEBP", "GIF", "AVIF")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
_PNG_DEPTH = 24  # the place of that byte

Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns at this figure and refuses at twice it
# glibc gives only blocks of over 32 MB straight back. Smaller ones would stay with each thread that decoded an image.
Image.core.set_block_size(64 * 2**20)
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # photo editors store megabytes of history
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module=r"PIL\.(Tiff|Jpeg)ImagePlugin")  # of damaged EXIF, naming no file


def read(file: IO[bytes], head: bytes, wanted: Wanted) -> Frames:
    is_heic = head[4:8] == b"ftyp" and any(brand in head[8:40] for brand in _HEIC_BRANDS)
    image = _open_heic(file) if is_heic else Image.open(file, formats=_FORMATS)
    if max(image.size) > MAX_SIDE:
        raise Refused(f"has a side of over {MAX_SIDE:,} pixels")
    is_png, pixels = image.format == "PNG", image.width * image.height
    is_deep = is_png and head[_PNG_DEPTH] == 16
    with turn_for(pixels):
        try:
            image.draft(None, (wanted.side, wanted.side))
            fits = 2 * pixels * len(image.getbands()) <= MAX_IMAGE_BYTES
            if fits and image.format == "JPEG2000" and image.mode in ("L", "I;16", "RGB", "RGBA"):
                found = _jpeg_2000(file, wanted)
            elif fits and is_deep and not wanted.view.is_earlier:
                found = _deep_png(file, image, wanted)
            else:
                found = frames_of(image, wanted)
            if not (is_deep or image.format == "TIFF" or {VIEWED, SEVERAL_FRAMES} & {*found.remarks}):
                found.remarks.append(ORDINARY)
            return found
        finally:
            Image.Image.close(image)  # frees the pixels before the next large image has its turn


def frames_of(image: Image.Image, wanted: Wanted) -> Frames:
    has_more = image.format != "MPO" and _has_more_frames(image)
    if has_more and image.format in _ANIMATED and not wanted.view.is_earlier:
        return _animation(image, wanted)
    remarks = [SEVERAL_FRAMES] * has_more
    if image.mode.startswith(("I", "F")) and not wanted.view.is_earlier:
        (picture,), more = with_alpha_last(np.asarray(image)).pictures(wanted.view)
        return Frames([upright_rgb(picture, wanted.side, orientation_of(image))], 1, remarks + more)
    return Frames([upright_rgb(image, wanted.side)], 1, remarks)


def _deep_png(file: IO[bytes], image: Image.Image, wanted: Wanted) -> Frames:
    """Pillow would drop the lower 8 bits of a colour."""
    import imagecodecs

    file.seek(0)
    (picture,), remarks = with_alpha_last(imagecodecs.png_decode(file.read())).pictures(wanted.view)
    turn = orientation_of(image) if "exif" in image.info else 1
    return Frames([upright_rgb(picture, wanted.side, turn)], 1, remarks)


def _jpeg_2000(file: IO[bytes], wanted: Wanted) -> Frames:
    """Likewise. A fourth band is infrared, as in aerial surveys, unless it is a mask."""
    import imagecodecs

    file.seek(0)
    block = np.atleast_3d(imagecodecs.jpeg2k_decode(file.read()))[None]
    count, bands = block.shape[-1], bands_to_show(block.shape[-1], wanted.view)
    alpha = block[..., 3] if count == 4 and 3 not in bands and is_mask(block[..., 3]) else None
    raster = Raster(block[..., bands], alpha, has_more_bands=count > len(bands) + (alpha is not None))
    (picture,), remarks = raster.pictures(wanted.view)
    return Frames([upright_rgb(picture, wanted.side)], 1, remarks)


def _animation(image: Image.Image, wanted: Wanted) -> Frames:
    count, shown, durations = getattr(image, "n_frames", 1), image.tell(), []
    if count > MAX_FRAMES:
        raise Refused(f"has over {MAX_FRAMES:,} frames")
    check_size(count, *image.size)
    for frame in ImageSequence.Iterator(image):
        frame.load()
        durations.append(frame.info.get("duration") or 100)  # in ms, as browsers take it
    *starts, end = accumulate(durations, initial=0)
    pictures = []
    for place in wanted.in_time(starts, end):
        image.seek(place)
        pictures.append(upright_rgb(image, wanted.side))
    image.seek(shown)  # it may be the caller's
    return Frames(pictures, len(starts), [VIEWED])


def _has_more_frames(image: Image.Image) -> bool:
    try:
        return bool(getattr(image, "is_animated", False))
    except Exception:  # the first frame is whole, whatever follows it
        return False


def _open_heic(file: IO[bytes]) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise Refused("is HEIC, which needs an extra: pip install 'fedaim[heic]'") from None
    image = HeifImageFile(file)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image
