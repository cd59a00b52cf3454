"""Streams the bottom-up attention features of Anderson et al. (CVPR 2018) from their TSV files into the cache."""

import base64
import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from fedaim.data.feature_cache import FeatureStore
from fedaim.data.image_folder import ImageFolder
from fedaim.data.images import file_digest
from fedaim.data.limits import MAX_REGION_ROW_BYTES
from fedaim.errors import FedaimError
from fedaim.regions import NO_LABEL, pack_regions

COLUMNS = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features")
_FIX = f"Each row holds {', '.join(COLUMNS)}, the last two as base64 of float32."


def import_regions(files: Sequence[Path], folder: ImageFolder, store: FeatureStore) -> tuple[int, int]:
    """Returns how many rows were stored, and how many are of images that the folder lacks."""
    stored, absent, width = 0, 0, store.width()
    for path in files:
        for place, cells in _rows(path):
            try:
                image = folder.locate(cells[0].decode())
                absent += image is None
                if image is None:
                    continue
                regions = _regions(cells)
            except (FedaimError, ValueError) as error:
                raise FedaimError(f"{place}: {str(error).rstrip('.')}. {_FIX}") from None
            if regions.shape[1] != (width := width or regions.shape[1]):
                raise FedaimError(f"{place}: its vectors differ in size from those imported before. Use a new --name.")
            store.put(file_digest(folder.root / image), regions)
            stored += 1
    return stored, absent


def _rows(path: Path) -> Iterator[tuple[str, list[bytes]]]:
    with path.open("rb") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_REGION_ROW_BYTES + 1), b""), 1):
            place = f"{path}, line {number}"
            if len(line) > MAX_REGION_ROW_BYTES:
                raise FedaimError(f"{place}: is longer than {MAX_REGION_ROW_BYTES // 10**6} MB. {_FIX}")
            line = line.removeprefix(b"\xef\xbb\xbf").strip()
            separator = re.search(rb"[\t,;]", line)
            cells = [cell.strip(b' "') for cell in line.split(separator[0] if separator else b"\t")]
            if not any(cells) or tuple(cell.lower().decode(errors="replace") for cell in cells) == COLUMNS:
                continue
            if len(cells) != len(COLUMNS):
                raise FedaimError(f"{place}: has {len(cells)} columns, not {len(COLUMNS)}. {_FIX}")
            yield place, cells


def _regions(cells: list[bytes]) -> np.ndarray:
    try:
        width, height, count = float(cells[1]), float(cells[2]), int(cells[3])
        # Python 3 writes bytes into a TSV file as b'...'.
        decoded = (base64.b64decode(cell.removeprefix(b"b'").rstrip(b"'"), validate=True) for cell in cells[4:])
        boxes, vectors = (np.frombuffer(content, "<f4") for content in decoded)
    except ValueError:
        raise ValueError("a number or a base64 cell is damaged") from None
    if count < 1 or boxes.size != 4 * count or not vectors.size or vectors.size % count:
        raise ValueError(f"its boxes and features are not those of {count} regions")
    if not (0 < width < math.inf and 0 < height < math.inf and np.isfinite(boxes).all()):
        raise ValueError("the image's size or a box is not a real one")
    if not np.abs(vectors).max() <= np.finfo(np.float16).max:
        raise ValueError("a feature is not finite, or too large for float16")
    vectors, boxes = vectors.reshape(count, -1), boxes.reshape(count, 4) / [width, height, width, height]
    return pack_regions(vectors.mean(0), vectors, boxes, np.ones(count), np.full(count, NO_LABEL))
