"""Decodes images to upright 8-bit RGB."""

import hashlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from fedaim.data import dicom
from fedaim.data.decoding import LARGE_PIXELS, NEWLY_READABLE, SEVERAL_FRAMES, Refused, turn_for
from fedaim.data.limits import MAX_IMAGE_BYTES, MAX_PIXELS, MAX_SIDE
from fedaim.data.stored import InMemory, OnDisk, Stored, TooLarge, why
from fedaim.errors import FedaimError

Picture = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | np.ndarray | Image.Image

# Told by content. Leaving out the rest keeps Pillow from starting Ghostscript on a renamed EPS file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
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

Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns at this figure and refuses at twice it
_PILLOWS_TEXT_LIMIT = 2**20
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # photo editors store megabytes of history
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module=r"PIL\.(Tiff|Jpeg)ImagePlugin")  # of damaged EXIF, naming no file


class UnreadableImage(FedaimError):
    def __init__(self, label: Path, reason: str) -> None:
        is_mendable = "pip install" in reason
        super().__init__(f"{label}: {reason}." + ("" if is_mendable else " Replace the file or leave it out."))
        self.reason = reason


@contextmanager
def opened(stored: Stored) -> Iterator[IO[bytes]]:
    """Whatever goes wrong with the file inside this block becomes an UnreadableImage."""
    try:
        with stored.open(MAX_IMAGE_BYTES) as file:
            yield file
    except TooLarge:
        raise UnreadableImage(stored.label, f"is over {MAX_IMAGE_BYTES // 10**6} MB") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(stored.label, f"has over {MAX_PIXELS // 10**6} million pixels") from None
    except UnidentifiedImageError:
        reason = "is not a JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF, HEIC or DICOM image"
        raise UnreadableImage(stored.label, reason) from None
    except Refused as error:
        raise UnreadableImage(stored.label, str(error)) from None
    except (MemoryError, FedaimError):
        raise
    except Exception as error:  # decoders raise errors of every kind for damaged files
        raise UnreadableImage(stored.label, f"cannot be read ({' '.join(why(error).split())})") from None


def digest_of(file: IO[bytes]) -> str:
    digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]
    file.seek(0)
    return digest


def file_digest(path: Path | Stored) -> str:
    with opened(OnDisk(path) if isinstance(path, Path) else path) as file:
        return digest_of(file)


def load_image(path: Path | Stored, at_least: int = 1024) -> Image.Image:
    """A large picture comes back smaller, with both sides still `at_least` pixels."""
    with opened(OnDisk(path) if isinstance(path, Path) else path) as file:
        return decode(file, at_least)[0]


def as_image(picture: Picture) -> Image.Image:
    """What the Python API takes for an image."""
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


def decode(file: IO[bytes], at_least: int = 1024) -> tuple[Image.Image, list[str]]:
    """The picture, and remarks on it. Call it inside `opened`."""
    head = file.read(dicom.HEAD_LENGTH)
    file.seek(0)
    if not head:
        raise Refused("is empty")
    if dicom.is_dicom(head):
        picture, remarks = dicom.render(file)
        return upright_rgb(picture, at_least), [*remarks, NEWLY_READABLE]
    is_heic = head[4:8] == b"ftyp" and any(brand in head[8:40] for brand in _HEIC_BRANDS)
    image = _open_heic(file) if is_heic else Image.open(file, formats=_FORMATS)
    if max(image.size) > MAX_SIDE:
        raise Refused(f"has a side of over {MAX_SIDE:,} pixels")
    with turn_for(image.width * image.height):
        try:
            image.draft(None, (at_least, at_least))
            picture = upright_rgb(image, at_least)
            remarks = [SEVERAL_FRAMES] if image.format != "MPO" and _has_more_frames(image) else []
            texts = image.info.values() if image.format == "PNG" else ()
            if is_heic or any(isinstance(text, str | bytes) and len(text) > _PILLOWS_TEXT_LIMIT for text in texts):
                remarks.append(NEWLY_READABLE)
            return picture, remarks
        finally:
            Image.Image.close(image)  # frees the pixels before the next large image has its turn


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


def upright_rgb(image: Image.Image, at_least: int | None = None) -> Image.Image:
    """Strip by strip, so that a large image is in memory once. No metadata comes along."""
    image.load()  # a TIFF file is turned as it loads
    orientation = _orientation(image)
    width, height = image.size[::-1] if orientation > 4 else image.size
    factor = max(1, min(width, height) // at_least, int((width * height / LARGE_PIXELS) ** 0.5)) if at_least else 1
    rows = factor * max(1, _STRIP_PIXELS // (factor * max(1, width)))
    tops = range(0, height, rows)

    def strip(top: int) -> Image.Image:
        start, stop = top, min(top + rows, height)
        if orientation in (3, 4, 7, 8):
            start, stop = height - stop, height - start
        part = image.crop((start, 0, stop, width) if orientation > 4 else (0, start, width, stop))
        return part.transpose(_TURNS[orientation]) if orientation > 1 else part

    white = None
    if image.mode.startswith(("I", "F")):
        # Pillow would clip these at 255. Scanners often fill only 10 or 12 of the 16 bits.
        brightest = max(float(_grey(strip(top)).max()) for top in tops)
        white = next((2**bits - 1 for bits in (1, 8, 10, 12, 14, 16) if brightest < 2**bits), brightest)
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


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        return int(orientation) if orientation in _TURNS else 1  # type: ignore[arg-type]
    except Exception:  # damaged EXIF does not harm the pixels
        return 1
