"""Frames of a NIfTI volume, through nibabel."""

import logging
import struct
from typing import IO

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from PIL import Image

from fedaim.data.images.decoding import FIRST_VOLUME, NO_ORIENTATION, Frames, Refused, Wanted
from fedaim.data.images.volumes import Volume, check_size, frames_of

HEAD_LENGTH = 348
_MOST_HEADER_BYTES = 50_000_000


def is_nifti(head: bytes) -> bool:
    return head[344:348] == b"n+1\0" or (
        head[4:8] == b"n+2\0" and 540 in struct.unpack("<I", head[:4]) + struct.unpack(">I", head[:4])
    )


def read(file: IO[bytes], head: bytes, wanted: Wanted) -> Frames:
    try:
        import nibabel
    except ImportError:
        raise Refused("is NIfTI, which needs an extra: pip install 'fedaim[nifti]'") from None
    logging.getLogger("nibabel.global").disabled = True  # it reports each field that it mends
    kind = nibabel.Nifti2Image if head[4:8] == b"n+2\0" else nibabel.Nifti1Image
    if not kind.header_class(file.read(kind.header_class.sizeof_hdr))["vox_offset"] <= _MOST_HEADER_BYTES:
        raise Refused(f"is NIfTI with a header of over {_MOST_HEADER_BYTES // 10**6} MB")
    file.seek(0)
    image = kind.from_stream(file)
    header, shape = image.header, (*image.shape, 1, 1)[:3]
    if sum(side > 1 for side in shape) < 2 or min(image.shape) < 1 or header.get_data_dtype().kind == "c":
        raise Refused("is NIfTI that holds no image of real numbers")
    check_size(*shape[::-1])

    def stored_slice(k: int) -> np.ndarray:
        try:
            values = np.asarray(image.dataobj[(slice(None), slice(None), k, 0, 0, 0, 0)[: image.ndim]]).T
        except (OSError, ValueError, EOFError):
            raise Refused("is NIfTI whose voxels are damaged or cut short") from None
        return structured_to_unstructured(values)[..., :3] if values.dtype.names else values

    steps = (np.asarray(image.affine)[:3, 2::-1] * [[-1], [-1], [1]]).T  # NIfTI's x and y point the other way
    block, count = frames_of(Volume((shape[2], shape[1], shape[0]), steps, stored_slice), wanted)
    low, high = float(header["cal_min"]), float(header["cal_max"])
    if block.ndim == 3 and (block.dtype != np.uint8 or high > low):
        block = np.nan_to_num(block.astype(np.float64), posinf=0, neginf=0)
        low, high = (low, high) if high > low else (block.min(), block.max())
        block = (255 * ((block - low) / (high - low or 1)).clip(0, 1)).round().astype(np.uint8)
    remarks = [FIRST_VOLUME] * (max(image.shape[3:], default=1) > 1)
    remarks += [NO_ORIENTATION] * (not (header["sform_code"] or header["qform_code"]))
    return Frames([Image.fromarray(frame) for frame in block], count, remarks)
