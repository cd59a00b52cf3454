"""Opens and decodes image files, or says why one cannot be used."""

import gzip
import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from PIL import Image, UnidentifiedImageError

from fedaim.data.containers.stored import OnDisk, Stored, TooLarge, why
from fedaim.data.images import dicom, stills, tiff
from fedaim.data.images.decoding import Frames, Refused, Wanted
from fedaim.data.images.upright import upright_rgb
from fedaim.data.limits import ALWAYS_UNPACKED_BYTES, MAX_IMAGE_BYTES, MAX_PIXELS
from fedaim.errors import FedaimError


class UnreadableImage(FedaimError):
    def __init__(self, label: Path, reason: str) -> None:
        is_mendable = "pip install" in reason or "`bands`" in reason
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
        reason = "is not a JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF, HEIC, PGM or DICOM image, a volume or a video"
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
        return decode(file, Wanted(1, at_least)).pictures[0]


def decode(file: IO[bytes], wanted: Wanted) -> Frames:
    """A picture, an animation or a stack of pages. Call it inside `opened`."""
    head = file.read(dicom.HEAD_LENGTH)
    file.seek(0)
    if not head:
        raise Refused("is empty")
    if head.startswith(b"\x1f\x8b"):
        return decode(gunzipped(file), wanted)
    if dicom.is_dicom(head):
        picture, remarks = dicom.render(file, wanted.view)
        return Frames([upright_rgb(picture, wanted.side)], 1, list(remarks))
    is_tiff = tiff.is_tiff(head) and not wanted.view.is_earlier
    if is_tiff and (found := tiff.read(file, wanted)):
        return found
    file.seek(0)
    try:
        return stills.read(file, head, wanted)
    except UnidentifiedImageError:  # Pillow lacks some plain kinds, such as big-endian BigTIFF
        if is_tiff and (found := tiff.read(file, wanted, even_if_plain=True)):
            return found
        raise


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
