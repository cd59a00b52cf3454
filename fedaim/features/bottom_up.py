"""Streams the bottom-up attention features of Anderson et al. (CVPR 2018) from their TSV files into the cache."""

import base64
import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from fedaim.data.annotations.columns import fold
from fedaim.data.images.folder import ImageFolder
from fedaim.data.images.loading import file_digest
from fedaim.data.limits import MAX_COLUMNS, MAX_REGION_ROW_BYTES
from fedaim.errors import FedaimError
from fedaim.features.cache import FeatureStore
from fedaim.features.regions import NO_LABEL, pack_regions

COLUMNS = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features")
MAX_TITLE_LINES = 99
_FIX = f"Each row holds {', '.join(COLUMNS)}, the last two as base64 of float32."


def import_regions(files: Sequence[Path], folder: ImageFolder, store: FeatureStore) -> tuple[int, int]:
    """Returns how many rows were stored, and how many are of images that the folder lacks."""
    stored, absent, width = 0, 0, store.width()
    for path in files:
        for place, cells in _rows(path):
            try:
                image = folder.locate(cells[0].removesuffix(".0"))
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


def _rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Cells in the order of COLUMNS. The published files have no header; where there is one, it is followed."""
    order, width, misfit, has_started = list(range(len(COLUMNS))), len(COLUMNS), None, False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_REGION_ROW_BYTES + 1), ""), 1):
            place = f"{path}, line {number}"
            if len(line) > MAX_REGION_ROW_BYTES:
                raise FedaimError(f"{place}: is longer than {MAX_REGION_ROW_BYTES // 10**6} MB. {_FIX}")
            separator = re.search(r"[\t,;|]", line)
            cells = [cell.strip().strip('"') for cell in line.split(separator[0] if separator else None, MAX_COLUMNS)]
            names = [fold(cell[:20]) for cell in cells]
            if {"boxes", "features"} <= set(names):
                if missing := [column for column in COLUMNS if fold(column) not in names]:
                    raise FedaimError(f"{place}: the header has no {missing[0]}. {_FIX}")
                order, width, misfit, has_started = [names.index(fold(c)) for c in COLUMNS], len(cells), None, True
            elif any(cells) and len(cells) >= width and not any(cells[width:]) and not misfit:
                has_started = True
                yield place, [cells[i] for i in order]
            elif any(cells):  # a title, if a header follows
                misfit = misfit or FedaimError(f"{place}: has {len(cells)} columns, not {width}. {_FIX}")
                if has_started or number > MAX_TITLE_LINES:
                    break
    if misfit:
        raise misfit


def _regions(cells: list[str]) -> np.ndarray:
    try:
        width, height, count = float(cells[1]), float(cells[2]), int(cells[3].removesuffix(".0"))
        # Python 3 writes bytes into a TSV file as b'...'.
        decoded = (base64.b64decode(cell.removeprefix("b'").rstrip("'"), validate=True) for cell in cells[4:])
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
