"""Opens and decodes image files, or says why one cannot be used."""

import gzip
import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from PIL import Image, PngImagePlugin, UnidentifiedImageError

from fedaim.data.containers.stored import OnDisk, Stored, TooLarge, why
from fedaim.data.images import dicom
from fedaim.data.images.decoding import NEWLY_READABLE, SEVERAL_FRAMES, Refused, turn_for
from fedaim.data.images.upright import upright_rgb
from fedaim.data.limits import ALWAYS_UNPACKED_BYTES, MAX_IMAGE_BYTES, MAX_PIXELS, MAX_SIDE
from fedaim.errors import FedaimError

# Told by content. Leaving out the rest keeps Pillow from starting Ghostscript on a renamed EPS file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")

Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns at this figure and refuses at twice it
# glibc gives only blocks of over 32 MB straight back. Smaller ones would stay with each thread that decoded an image.
Image.core.set_block_size(64 * 2**20)
_PILLOWS_TEXT_LIMIT = 2**20
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # photo editors store megabytes of history
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module=r"PIL\.(Tiff|Jpeg)ImagePlugin")  # of damaged EXIF, naming no file


class UnreadableImage(FedaimError):
    def __init__(self, label: Path, reason: str) -> None:
        is_mendable = "pip install" in reason
        super().__init__(f"{label}: {reason}." + ("" if is_mendable else " Replace the file or leave it out."))
        self.name, self.reason = label.name, reason


@contextmanager
def opened(stored: Stored, limit: int = MAX_IMAGE_BYTES) -> Iterator[IO[bytes]]:
    """Whatever goes wrong with the file inside this block becomes an UnreadableImage."""
    try:
        with stored.open(limit) as file:
            yield file
    except TooLarge as error:
        raise UnreadableImage(stored.label, f"is over {(error.args or [limit])[0] // 10**6:,} MB") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(stored.label, f"has over {MAX_PIXELS // 10**6} million pixels") from None
    except UnidentifiedImageError:
        reason = "is not a JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF, HEIC or DICOM image, a NIfTI volume or a video"
        raise UnreadableImage(stored.label, reason) from None
    except Refused as error:
        raise UnreadableImage(stored.label, str(error)) from None
    except (MemoryError, FedaimError):
        raise
    except Exception as error:  # decoders raise errors of every kind for damaged files
        raise UnreadableImage(stored.label, f"cannot be read ({' '.join(why(error).split())})") from None


def digest_of(file: IO[bytes]) -> str:
    digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    file.seek(0)
    return digest


def file_digest(path: Path | Stored) -> str:
    with opened(OnDisk(path) if isinstance(path, Path) else path) as file:
        return digest_of(file)


def load_image(path: Path | Stored, at_least: int = 1024) -> Image.Image:
    """A large picture comes back smaller, with both sides still `at_least` pixels."""
    with opened(OnDisk(path) if isinstance(path, Path) else path) as file:
        return decode(file, at_least)[0]


def decode(file: IO[bytes], at_least: int = 1024) -> tuple[Image.Image, list[str]]:
    """The picture, and remarks on it. Call it inside `opened`."""
    head = file.read(dicom.HEAD_LENGTH)
    file.seek(0)
    if not head:
        raise Refused("is empty")
    if head.startswith(b"\x1f\x8b"):
        return decode(gunzipped(file), at_least)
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


def gunzipped(file: IO[bytes]) -> IO[bytes]:
    """Of a DICOM file."""
    with gzip.open(file) as unpacked:
        if not dicom.is_dicom(unpacked.read(dicom.HEAD_LENGTH)):
            raise UnidentifiedImageError
        while unpacked.read(2**20):  # measured first, so that what is refused never takes memory
            if unpacked.tell() > ALWAYS_UNPACKED_BYTES:
                raise Refused(f"is DICOM that unpacks to over {ALWAYS_UNPACKED_BYTES // 10**6} MB")
        unpacked.seek(0)
        return io.BytesIO(unpacked.read())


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
