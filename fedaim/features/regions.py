"""How a detector's regions lie in a feature array.

Each row is a feature vector and then six columns: the box (left, top, right, bottom, as shares of the image),
the detector's confidence, and its label's number. The first row is the whole image; the best region is next.
"""

import re
from typing import TYPE_CHECKING

import numpy as np

from fedaim.errors import FedaimError
from fedaim.settings.model import REGIONS

if TYPE_CHECKING:
    from torch import Tensor

BOX, CONFIDENCE, LABEL = slice(-6, -2), -2, -1
NO_LABEL = -1
IMPORTED = "imported:"  # begins the name of features that were computed elsewhere


def imported_key(name: str) -> str:
    """The folder in the feature cache."""
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise FedaimError(f"'{name}' cannot name imported features. Use up to 64 letters, digits, '-' and '_'.")
    return f"imported-{name.lower()}"


def pack_regions(
    whole: np.ndarray, vectors: np.ndarray, boxes: np.ndarray, confidences: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """(1 + 36, F + 6). Too few regions are filled up with the whole image, at no confidence."""
    best = np.argsort(-confidences, kind="stable")[:REGIONS]
    rows = np.tile(np.concatenate([whole, [0, 0, 1, 1, 0, NO_LABEL]]), (1 + REGIONS, 1))
    rows[1 : 1 + len(best)] = np.column_stack([vectors, boxes.clip(0, 1), confidences, labels])[best]
    return rows.astype(np.float32)


def overlap_ratios(first: "Tensor", second: "Tensor") -> "Tensor":
    """Intersection over union: (..., N, 4) and (..., M, 4) > (..., N, M)"""
    a, b = first[..., :, None, :], second[..., None, :, :]
    common = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(min=0).prod(-1)
    areas = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)
    return common / (areas - common).clamp(min=1e-12)
