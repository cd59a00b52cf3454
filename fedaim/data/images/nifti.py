"""Frames of a NIfTI or Analyze volume, through nibabel."""

import io
import logging
import math
import struct
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from PIL import Image

from fedaim.data.images.decoding import FIRST_VOLUME, NO_ORIENTATION, VIEWED, Frames, Refused, Wanted
from fedaim.data.images.values import Measured, linear, to_pixels
from fedaim.data.images.volumes import Volume, check_size, check_unpacked, frames_of

HEAD_LENGTH = 348
_MOST_HEADER_BYTES = 50_000_000


def is_nifti(head: bytes) -> bool:
    return head[344:348] == b"n+1\0" or (head[4:8] == b"n+2\0" and _starts_with(head, 540))


def is_header_alone(head: bytes) -> bool:
    """The .hdr file of a pair. A DICOM file may start with anything, and some start like one."""
    is_header = len(head) >= HEAD_LENGTH and (_starts_with(head, 348) or _starts_with(head, 540))
    return is_header and not is_nifti(head) and head[128:132] != b"DICM"


def _starts_with(head: bytes, number: int) -> bool:
    return head[:4] in (struct.pack("<I", number), struct.pack(">I", number))


def read(file: IO[bytes], head: bytes, size: int, wanted: Wanted, voxels: IO[bytes] | None = None) -> Frames:
    """`size` is that of the file as it is stored. A pair has its `voxels` in a second file."""
    image = _open(file, head, voxels)
    header, shape, is_earlier = image.header, (*image.shape, 1, 1)[:3], wanted.view.is_earlier
    if sum(side > 1 for side in shape) < 2 or min(image.shape) < 1 or header.get_data_dtype().kind == "c":
        raise Refused("is NIfTI that holds no image of real numbers")
    check_size(*shape[::-1])
    check_unpacked(size, math.prod(image.shape) * header.get_data_dtype().itemsize)
    is_vector = image.shape[3:] in ((1, 3), (1, 4)) and not is_earlier  # as ITK writes colours

    def stored_slice(k: int, colour: int = 0) -> np.ndarray:
        try:
            values = np.asarray(image.dataobj[(slice(None), slice(None), k, 0, colour, 0, 0)[: image.ndim]]).T
        except (OSError, ValueError, EOFError):
            raise Refused("is NIfTI whose voxels are damaged or cut short") from None
        return structured_to_unstructured(values)[..., :3] if values.dtype.names else values

    steps = (np.asarray(image.affine)[:3, 2::-1] * [[-1], [-1], [1]]).T  # NIfTI's x and y point the other way
    # A colour at a time, since a compressed file is quick to read only forwards.
    colours = [
        frames_of(Volume((shape[2], shape[1], shape[0]), steps, partial(stored_slice, colour=colour)), wanted)
        for colour in range(3 if is_vector else 1)
    ]
    block = np.stack([block for block, _ in colours], axis=-1) if is_vector else colours[0][0]
    low, high = float(header["cal_min"]), float(header["cal_max"])
    own = linear(low, high) if high > low and block.ndim == 3 else None
    is_picture = block.dtype == np.uint8 and (block.ndim == 4 or is_earlier)
    block = np.nan_to_num(block, posinf=0, neginf=0) if is_earlier else block
    pixels, remarks = to_pixels(Measured(block, own=own, is_picture=is_picture), wanted.view)
    remarks += [VIEWED, *[FIRST_VOLUME] * (max(image.shape[3:], default=1) > 1 and not is_vector)]
    remarks += [NO_ORIENTATION] * (not (header.get("sform_code") or header.get("qform_code")))
    return Frames([Image.fromarray(frame) for frame in pixels], colours[0][1], remarks)


def _open(file: IO[bytes], head: bytes, voxels: IO[bytes] | None) -> Any:
    try:
        import nibabel
    except ImportError:
        raise Refused("is NIfTI, which needs an extra: pip install 'fedaim[nifti]'") from None
    logging.getLogger("nibabel.global").disabled = True  # it reports each field that it mends
    is_second = _starts_with(head, 540)
    if voxels is None:
        kind = nibabel.Nifti2Image if is_second else nibabel.Nifti1Image
    else:
        first = nibabel.Nifti1Pair if head[344:348] == b"ni1\0" else nibabel.Spm2AnalyzeImage
        kind = nibabel.Nifti2Pair if is_second else first
    if not kind.header_class(file.read(kind.header_class.sizeof_hdr))["vox_offset"] <= _MOST_HEADER_BYTES:
        raise Refused(f"is NIfTI with a header of over {_MOST_HEADER_BYTES // 10**6} MB")
    file.seek(0)
    files = kind.make_file_map({"header": file, "image": voxels or file, "mat": io.BytesIO()})
    return kind.from_file_map(files, mmap=False)
