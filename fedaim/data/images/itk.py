"""Frames of a MetaImage or NRRD volume, through SimpleITK."""

import math
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import numpy as np
from PIL import Image

from fedaim.data.images.decoding import FIRST_VOLUME, VIEWED, Frames, Refused, Wanted, turn_for
from fedaim.data.images.values import Measured, to_pixels
from fedaim.data.images.volumes import Volume, check_size, check_unpacked, frames_of

_MOST_HEADER_BYTES = 1_000_000
_READERS = {"NRRD": ("NrrdImageIO", ".nrrd"), "MetaImage": ("MetaImageIO", ".mha")}


def format_of(head: bytes) -> str | None:
    if head.startswith(b"NRRD000"):
        return "NRRD"
    return "MetaImage" if re.match(rb"\s*(Comment|ObjectType|NDims) *=", head) else None


def data_file_in(file: IO[bytes]) -> str | None:
    """The name that the header gives to the file of its voxels. None if they follow it."""
    file.seek(0)
    start = file.read(_MOST_HEADER_BYTES)
    file.seek(0)
    if start.startswith(b"NRRD"):
        header, *rest = re.split(rb"\n\r?\n", start, maxsplit=1)
        named = re.search(rb"(?im)^data ?file:(.*)", header)
        is_whole = bool(rest) or len(start) < _MOST_HEADER_BYTES
    else:
        named = re.search(rb"(?m)^\s*ElementDataFile\s*[=:](.*)", start)
        is_whole = bool(named)
    if not is_whole:
        raise Refused("is a volume whose header is damaged")
    name = named[1].strip().decode(errors="replace").removeprefix("./") if named else "LOCAL"
    return None if name in ("LOCAL", "Local", "local") else name


def read(file: IO[bytes], kind: str, path: Path | None, size: int, wanted: Wanted) -> Frames:
    """SimpleITK reads only from a `path`, so a file that has none is copied to one."""
    if path is None:
        with TemporaryDirectory() as folder:
            with (path := Path(folder, "volume" + _READERS[kind][1])).open("wb") as copy:
                shutil.copyfileobj(file, copy)
            return read(file, kind, path, size, wanted)
    try:
        import SimpleITK
    except ImportError:
        raise Refused(f"is {kind}. Convert it to .nii.gz, or pip install 'fedaim[itk]'") from None
    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO(_READERS[kind][0])
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        sides, colours = (*reader.GetSize(), 1)[: max(3, reader.GetDimension())], reader.GetNumberOfComponents()
        check_size(math.prod(sides[2:]) * colours, *sides[:2])
        voxel = SimpleITK.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
        check_unpacked(size, math.prod(sides) * colours * voxel)
        with turn_for(math.prod(sides)):
            image = reader.Execute()
            voxels = SimpleITK.GetArrayViewFromImage(image).reshape(-1, *sides[2::-1], colours)
            if voxels.dtype.kind == "c":
                raise Refused(f"is {kind} that holds no image of real numbers")
            volume = voxels[0, ..., :3] if colours in (3, 4) else voxels[0, ..., 0]
            axes, steps = min(3, image.GetDimension()), np.eye(3)
            directions = np.reshape(image.GetDirection(), (image.GetDimension(), -1)) * image.GetSpacing()
            steps[:axes, :axes] = directions[:axes, :axes]
            block, count = frames_of(Volume(volume.shape[:3], steps.T[::-1], volume.__getitem__), wanted)
    except RuntimeError:
        raise Refused(f"is {kind} that is damaged or cut short") from None
    pixels, remarks = to_pixels(Measured(block, is_picture=block.dtype == np.uint8 and block.ndim == 4), wanted.view)
    remarks += [VIEWED, *[FIRST_VOLUME] * (len(voxels) > 1 or colours not in (1, 3, 4))]
    return Frames([Image.fromarray(frame) for frame in pixels], count, remarks)
