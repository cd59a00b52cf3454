"""Decodes photographs to upright 8-bit RGB."""

import hashlib
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedaim.data.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from fedaim.errors import FedaimError

# Told by content. Leaving out the rest keeps Pillow from starting Ghostscript on a renamed EPS file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns at this figure and refuses at twice it


class UnreadableImage(FedaimError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}. Replace the file or leave it out.")
        self.reason = reason


warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def file_digest(path: Path) -> str:
    try:
        if not path.is_file():
            raise UnreadableImage(path, "is not a file")
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise UnreadableImage(path, f"is over {MAX_IMAGE_BYTES // 10**6} MB")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UnreadableImage(path, f"cannot be read ({error.strerror})") from None


def load_image(path: Path, at_least: int = 1024) -> Image.Image:
    """A large picture comes back smaller, with both sides still `at_least` pixels."""
    try:
        with Image.open(path, formats=_FORMATS) as file:
            file.draft(None, (at_least, at_least))
            image = upright_rgb(file)
            return image.reduce(max(1, min(image.size) // at_least))
    except Image.DecompressionBombError:
        raise UnreadableImage(path, f"has over {MAX_PIXELS // 10**6} million pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImage(path, "is not a JPEG, PNG, WebP, BMP, GIF, TIFF or AVIF image") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadableImage(path, f"cannot be read ({getattr(error, 'strerror', None) or error})") from None


def upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow would clip these at 255. Scanners often fill only 10 or 12 of the 16 bits.
        grey = np.nan_to_num(np.asarray(image, dtype=np.float32)).clip(min=0)
        top = float(grey.max())
        white = next((2**bits - 1 for bits in (1, 8, 10, 12, 14, 16) if top < 2**bits), top)
        image = Image.fromarray((grey * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
