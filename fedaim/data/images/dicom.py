"""Reads a DICOM file, and renders a frame as a viewer would.

Tags hold patients' details, and pydicom quotes tags in its errors, warnings and log. None of those is passed on.
"""

import logging
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any

import numpy as np
from PIL import Image

from fedaim.data.images.decoding import BURNED_IN_TEXT, VIEWED, Refused, turn_for
from fedaim.data.images.values import Curve, Measured, to_pixels
from fedaim.data.limits import ALWAYS_UNPACKED_BYTES, MAX_IMAGE_BYTES, MAX_PIXELS
from fedaim.errors import FedaimError
from fedaim.settings.view import View

HEAD_LENGTH = 132
BAD_PIXELS = "is DICOM whose pixels are damaged, cut short or not as its header describes them"
_EXTRA = "needs an extra: pip install 'fedaim[dicom]'"
_PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_PADDING_ENDS = ("Value", "RangeLimit")
_GREY = ("MONOCHROME1", "MONOCHROME2")
_COLOUR = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT", "PALETTE COLOR")
_FIRST_TAG = re.compile(rb"(?s)[\x02\x08]\0.\0(?:[A-Z]{2}|..\0\0|\xff{4})|\0[\x02\x08]\0.[A-Z]{2}")


def is_dicom(head: bytes) -> bool:
    """By its mark or, as old scanners write none, by a first tag from group 2 or 8 and a likely type or length."""
    return head[128:132] == b"DICM" or _FIRST_TAG.match(head) is not None


@contextmanager
def blaming(fault: str) -> Iterator[None]:
    """Any error of pydicom's becomes this reason."""
    try:
        yield
    except (Refused, FedaimError, MemoryError):
        raise
    except Exception:
        raise Refused(fault) from None


def read_header(file: IO[bytes], with_pixels: bool = False) -> Any:
    """Of a file whose pixels pydicom can decode."""
    try:
        import pydicom
    except ImportError:
        raise Refused(f"is DICOM, which {_EXTRA}") from None
    logging.getLogger("pydicom").disabled = True
    warnings.filterwarnings("ignore", module="pydicom|fedaim.data.images.dicom")
    with blaming("is a damaged DICOM file"):
        file.seek(0)
        _check_deflated_size(file)
        scan = pydicom.dcmread(file, force=True, stop_before_pixels=not with_pixels)
        is_deflated = scan.file_meta.get("TransferSyntaxUID") == pydicom.uid.DeflatedExplicitVRLittleEndian
        _check_readable(
            scan, any(tag in scan for tag in _PIXEL_TAGS) if with_pixels else is_deflated or bool(file.read(1))
        )
    with blaming(BAD_PIXELS):
        frame_count(scan)
    return scan


def frame_count(scan: Any) -> int:
    return max(1, int(scan.get("NumberOfFrames") or 1))


def remarks_on(scan: Any) -> list[str]:
    return [BURNED_IN_TEXT] if str(scan.get("BurnedInAnnotation")).strip().upper() == "YES" else []


def render(file: IO[bytes], view: View) -> tuple[Image.Image, list[str]]:
    """The first frame in 8 bits, and remarks on it."""
    scan = read_header(file, with_pixels=True)
    from pydicom.pixels import pixel_array

    with turn_for(scan.Rows * scan.Columns):
        with blaming(BAD_PIXELS):
            frame = pixel_array(scan, index=0)
        with blaming("is DICOM whose rescaling, window or palette is damaged"):
            if scan.PhotometricInterpretation not in _GREY:
                return Image.fromarray(_colour(frame, scan)), remarks_on(scan)
            pixels, remarks = shown(Measured(frame, lambda strip: measured(strip, scan, 0, view)), scan, 0, view)
            return Image.fromarray(pixels), remarks_on(scan) + remarks


def _check_deflated_size(file: IO[bytes]) -> None:
    """pydicom inflates a deflated file whole, whatever it grows to."""
    from pydicom import filereader, uid

    filereader.read_preamble(file, force=True)  # type: ignore[arg-type]
    meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)  # type: ignore[arg-type]
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while not inflater.eof and (chunk := file.read(10_000)):
            if (size := size + len(inflater.decompress(chunk))) > ALWAYS_UNPACKED_BYTES:
                raise Refused(f"is DICOM that unpacks to over {ALWAYS_UNPACKED_BYTES // 10**6} MB")
    file.seek(0)


def _check_readable(scan: Any, has_pixels: bool) -> None:
    from pydicom import pixels, uid

    if not has_pixels:
        is_cut = "Rows" in scan or not len(scan)
        raise Refused("is DICOM whose pixels are missing or cut short" if is_cut else "is DICOM that holds no image")
    if not all(scan.get(tag) for tag in ("Rows", "Columns", "BitsAllocated", "PhotometricInterpretation")):
        raise Refused("is DICOM whose header does not describe its pixels")
    if scan.Rows * scan.Columns > MAX_PIXELS:
        raise Refused(f"has over {MAX_PIXELS // 10**6} million pixels")
    if scan.Rows * scan.Columns * (scan.get("SamplesPerPixel") or 1) * scan.BitsAllocated > 8 * MAX_IMAGE_BYTES:
        raise Refused(f"is DICOM with a frame of over {MAX_IMAGE_BYTES // 10**6} MB")
    if scan.PhotometricInterpretation not in _GREY + _COLOUR:
        raise Refused("is DICOM in a colour space that fedaim does not read")
    if not scan.file_meta.get("TransferSyntaxUID"):
        is_implicit, is_little_endian = scan.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        scan.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    try:
        decoder = pixels.get_decoder(scan.file_meta.TransferSyntaxUID)
    except NotImplementedError:
        raise Refused("is DICOM video, or has a compression that pydicom does not read") from None
    # Pillow offers itself for these too, but reads only some of their files.
    needs_libjpeg = scan.file_meta.TransferSyntaxUID == uid.JPEGExtended12Bit and scan.BitsAllocated > 8
    if not decoder.is_available or (needs_libjpeg and set(decoder.available_plugins) <= {"pillow"}):
        raise Refused(f"is compressed DICOM, which {_EXTRA}")


def _colour(frame: np.ndarray, scan: Any) -> np.ndarray:
    """pydicom has turned YBR into RGB already."""
    from pydicom.pixels import apply_color_lut

    bits = scan.BitsStored
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        frame = apply_color_lut(frame, scan)[..., :3]
        bits = 16 if frame.max() > 255 else 8  # some palettes keep 8-bit colours in 16-bit entries
    return (frame >> (bits - 8) if bits > 8 else frame).astype(np.uint8)


def measured(stored: np.ndarray, scan: Any, index: int, view: View) -> np.ndarray:
    """A frame's stored values in physical units with NaN for padding, or its colours in 8 bits."""
    from pydicom.pixels import apply_modality_lut

    if scan.PhotometricInterpretation not in _GREY:
        return _colour(stored, scan)
    rescaling = group(scan, "PixelValueTransformationSequence", index)
    if rescaling.get("ModalityLUTSequence"):
        values = apply_modality_lut(stored.astype(np.int64), scan).astype(np.float64)
    else:
        values = stored.astype(np.float64)
        values = np.nan_to_num(values, posinf=0, neginf=0) if view.is_earlier else values
        values = values * (first(rescaling, "RescaleSlope") or 1) + (first(rescaling, "RescaleIntercept") or 0)
    if (padding := _padding(scan)) and not view.is_earlier:
        # Writers mix up whether these tags are signed, so they are read in the pixels' own type.
        ends = np.array(padding, np.int64 if stored.dtype.kind in "iu" else float).astype(stored.dtype)
        values[(stored >= ends.min()) & (stored <= ends.max())] = np.nan
    return values


def _padding(scan: Any) -> list[float]:
    """A stored value, or the ends of a range of them."""
    found = [scan.get(f"{kind}PixelPadding{end}") for kind in ("", "Float", "DoubleFloat") for end in _PADDING_ENDS]
    order: Any = "little" if scan.original_encoding[1] is not False else "big"
    return [int.from_bytes(end, order) if type(end) is bytes else end for end in found if end not in (None, b"")]


def shown(values: Measured, scan: Any, index: int, view: View) -> tuple[np.ndarray, list[str]]:
    """Grey values in 8 bits, and remarks."""
    rescaling = group(scan, "PixelValueTransformationSequence", index)
    is_rescaled = (first(rescaling, "RescaleSlope") or 1) != 1 or first(rescaling, "RescaleIntercept")
    is_plain = (scan.BitsAllocated, scan.get("BitsStored"), scan.get("PixelRepresentation") or 0) == (8, 8, 0)
    described = replace(
        values,
        own=_own_window(scan, index),
        is_picture=is_plain and not (is_rescaled or rescaling.get("ModalityLUTSequence")),
        is_inverse=scan.PhotometricInterpretation == "MONOCHROME1" or scan.get("PresentationLUTShape") == "INVERSE",
    )
    pixels, remarks = to_pixels(described, view)
    return pixels, remarks + [VIEWED] * bool(_padding(scan) or "BitsStored" not in scan)  # or it holds floats


def _own_window(scan: Any, index: int) -> Curve | None:
    """The file's first table or window."""
    from pydicom.pixels import apply_voi

    view = group(scan, "FrameVOILUTSequence", index)
    tables, centre, width = view.get("VOILUTSequence"), first(view, "WindowCenter"), first(view, "WindowWidth")
    if tables and tables[0].get("LUTData") is not None:
        entries, start, bits = tables[0].LUTDescriptor
        view.file_meta, last = scan.file_meta, start + (entries or 2**16) - 1
        # pydicom keeps a table's indices in the type of its entries, where those past the end would wrap around.
        return lambda values: apply_voi(values.round().clip(start, last).astype(np.int64), view) / (2**bits - 1)
    if centre is not None and width is not None and width > 0:
        return lambda values: _windowed(values, centre, width, str(view.get("VOILUTFunction") or "LINEAR").upper())
    return None


def _windowed(values: np.ndarray, centre: float, width: float, function: str) -> np.ndarray:
    """The three functions of DICOM PS3.3, C.11.2.1, with 0 for black and 1 for white."""
    if function == "SIGMOID":
        return 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
    if function != "LINEAR_EXACT" and width >= 1:
        centre, width = centre - 0.5, width - 1
    return (values - centre) / width + 0.5 if width else (values > centre).astype(np.float64)


def group(scan: Any, sequence: str, index: int) -> Any:
    """Enhanced CT and MR files keep a frame's geometry, rescaling and window in functional groups."""
    for groups, place in (("PerFrameFunctionalGroupsSequence", index), ("SharedFunctionalGroupsSequence", 0)):
        if scan.get(groups) and (found := scan.get(groups)[place].get(sequence)):
            return found[0]
    return scan


def first(tags: Any, name: str) -> float | None:
    if name not in tags or not tags[name].VM:
        return None
    value = float(tags[name].value[0] if tags[name].VM > 1 else tags[name].value)
    if not np.isfinite(value):
        raise ValueError(name)
    return value
