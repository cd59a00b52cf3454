"""Renders a DICOM file's first frame as a viewer would.

Tags hold patients' details, and pydicom quotes tags in its errors, warnings and log. None of those is passed on.
"""

import logging
import struct
import warnings
import zlib
from typing import IO, Any

import numpy as np
from PIL import Image

from fedaim.data.images.decoding import BURNED_IN_TEXT, SEVERAL_FRAMES, Refused, turn_for
from fedaim.data.limits import ALWAYS_UNPACKED_BYTES, MAX_IMAGE_BYTES, MAX_PIXELS

HEAD_LENGTH = 132
_EXTRA = "needs an extra: pip install 'fedaim[dicom]'"
_PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_GREY = ("MONOCHROME1", "MONOCHROME2")
_COLOUR = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT", "PALETTE COLOR")
_STRIP_PIXELS = 2_000_000
_FIRST_TAGS = {
    struct.pack(f"{order}HH", group, element) for order in "<>" for group in (2, 8) for element in (0, 1, 5, 8, 22)
}


def is_dicom(head: bytes) -> bool:
    """By its mark or, as old scanners write none, by a first tag from the start of group 2 or 8."""
    return head[128:132] == b"DICM" or head[:4] in _FIRST_TAGS


def render(file: IO[bytes]) -> tuple[Image.Image, list[str]]:
    """The picture in 8 bits, and remarks on it."""
    try:
        import pydicom
    except ImportError:
        raise Refused(f"is DICOM, which {_EXTRA}") from None
    logging.getLogger("pydicom").disabled = True
    warnings.filterwarnings("ignore", module="pydicom|fedaim.data.images.dicom")
    fault = "is a damaged DICOM file"
    try:
        _check_deflated_size(file)
        scan = pydicom.dcmread(file, force=True)
        _check_readable(scan)
        remarks = [BURNED_IN_TEXT] if str(scan.get("BurnedInAnnotation")).strip().upper() == "YES" else []
        with turn_for(scan.Rows * scan.Columns):
            fault = "is DICOM whose pixels are damaged, cut short or not as its header describes them"
            frame = pydicom.pixels.pixel_array(scan, index=0)
            remarks += [SEVERAL_FRAMES] * (int(scan.get("NumberOfFrames") or 1) > 1)
            fault = "is DICOM whose rescaling, window or palette is damaged"
            pixels = _grey(frame, scan) if scan.PhotometricInterpretation in _GREY else _colour(frame, scan)
            return Image.fromarray(pixels), remarks
    except (Refused, MemoryError):
        raise
    except Exception:
        pass
    raise Refused(fault)  # outside the handler, so that no traceback holds pydicom's error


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


def _check_readable(scan: Any) -> None:
    from pydicom import pixels, uid

    if not any(tag in scan for tag in _PIXEL_TAGS):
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


def _grey(frame: np.ndarray, scan: Any) -> np.ndarray:
    """Stored values > physical units > the file's first window or table. With neither, darkest to brightest."""
    from pydicom.pixels import apply_modality_lut, apply_voi

    rescaling, view = _group(scan, "PixelValueTransformationSequence"), _group(scan, "FrameVOILUTSequence")
    tables = view.get("VOILUTSequence")
    centre, width = _first(view, "WindowCenter"), _first(view, "WindowWidth")
    slope, intercept = _first(rescaling, "RescaleSlope") or 1, _first(rescaling, "RescaleIntercept") or 0

    def physical(strip: np.ndarray) -> np.ndarray:
        if rescaling.get("ModalityLUTSequence"):
            return apply_modality_lut(strip.astype(np.int64), scan).astype(np.float64)
        return np.nan_to_num(strip.astype(np.float64), posinf=0, neginf=0) * slope + intercept

    strips = np.array_split(frame, min(len(frame), -(-frame.size // _STRIP_PIXELS)))
    if tables and tables[0].get("LUTData") is not None:
        entries, first, bits = tables[0].LUTDescriptor
        view.file_meta = scan.file_meta
        # pydicom keeps a table's indices in the type of its entries, where those past the end would wrap around.
        inside = (physical(strip).round().clip(first, first + (entries or 2**16) - 1) for strip in strips)
        shown = (apply_voi(values.astype(np.int64), view) / (2**bits - 1) for values in inside)
    elif centre is not None and width is not None and width > 0:
        function = str(view.get("VOILUTFunction") or "LINEAR").upper()
        shown = (_windowed(physical(strip), centre, width, function) for strip in strips)
    else:
        ends = [0.0, 255.0]  # plain 8-bit pixels are meant to be shown as they are
        is_plain = frame.dtype == np.uint8 and scan.get("BitsStored") == 8 and (slope, intercept) == (1, 0)
        if not is_plain or "ModalityLUTSequence" in scan:
            ends = [end for values in map(physical, strips) for end in (values.min(), values.max())]
        low, span = min(ends), max(ends) - min(ends) or 1
        shown = ((physical(strip) - low) / span for strip in strips)
    pixels = np.concatenate([(255 * share.clip(0, 1)).round().astype(np.uint8) for share in shown])
    is_inverse = scan.PhotometricInterpretation == "MONOCHROME1" or scan.get("PresentationLUTShape") == "INVERSE"
    return 255 - pixels if is_inverse else pixels


def _windowed(values: np.ndarray, centre: float, width: float, function: str) -> np.ndarray:
    """The three functions of DICOM PS3.3, C.11.2.1, with 0 for black and 1 for white."""
    if function == "SIGMOID":
        return 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
    if function != "LINEAR_EXACT" and width >= 1:
        centre, width = centre - 0.5, width - 1
    return (values - centre) / width + 0.5 if width else (values > centre).astype(np.float64)


def _group(scan: Any, sequence: str) -> Any:
    """Enhanced CT and MR files keep a frame's rescaling and window in functional groups."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if scan.get(groups) and (found := scan.get(groups)[0].get(sequence)):
            return found[0]
    return scan


def _first(tags: Any, name: str) -> float | None:
    if name not in tags or not tags[name].VM:
        return None
    value = float(tags[name].value[0] if tags[name].VM > 1 else tags[name].value)
    if not np.isfinite(value):
        raise ValueError(name)
    return value
