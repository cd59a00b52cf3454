"""A public list of concept words: detectors that score each for an image, and the vectors that they start from."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F


class ZeroShotDetector(nn.Module):
    """Similarity of the whole-image vector to each word's text vector. Nothing is trained."""

    text_vectors: Tensor

    def __init__(self, concepts: int, feature_width: int) -> None:
        super().__init__()
        self.register_buffer("text_vectors", torch.zeros(concepts, feature_width))

    def forward(self, whole: Tensor) -> Tensor:
        with torch.autocast(whole.device.type, enabled=False):
            return F.normalize(whole, dim=-1) @ self.text_vectors.T / self.text_vectors.norm(dim=-1).clamp(min=1e-12)


class MultipleInstanceDetector(nn.Module):
    """A word is in an image if any region shows it: noisy-OR over regions (Fang et al., CVPR 2015)."""

    def __init__(self, concepts: int, feature_width: int, width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(feature_width, width)
        self.words = nn.Linear(width, concepts)
        # Most words are absent; without this, 36 undecided regions would make every word certain.
        nn.init.constant_(self.words.bias, -7.0)

    def forward(self, cells: Tensor) -> Tensor:
        """(B, cells, F) > (B, concepts), the log-odds that the word applies."""
        absent = F.softplus(self.words(F.relu(self.hidden(cells))).float()).sum(1)  # -log P(no region has it)
        absent = absent.clamp(min=1e-12)
        return absent + torch.log(-torch.expm1(-absent))


def seeded_vectors(words: Sequence[str], width: int) -> Tensor:
    """Random unit vectors that depend on the word alone, so that sites start alike whatever their vocabularies."""
    return F.normalize(torch.stack([seeded_normal(word.lower(), width) for word in words]), dim=-1)


def public_vectors(words: Sequence[str], text_vectors: Tensor | None, width: int) -> Tensor:
    """Unit vectors that every site computes alike, so that aimNet's input means the same at each."""
    if text_vectors is None or len(words) == 1:
        return seeded_vectors(words, width)
    return projected(_centred(text_vectors), width)


def projected(vectors: Tensor, width: int) -> Tensor:
    """Unit vectors of another width, with about the same angles between them."""
    projection = seeded_normal("projection", vectors.shape[1] * width).view(-1, width)
    return F.normalize(vectors @ projection, dim=-1)


def _centred(vectors: Tensor) -> Tensor:
    unit = F.normalize(vectors, dim=-1)
    return F.normalize(unit - unit.mean(0), dim=-1)


def seeded_normal(seed: str, size: int) -> Tensor:
    # NumPy guarantees this generator's stream across its versions.
    generator = np.random.RandomState(int.from_bytes(hashlib.sha256(seed.encode()).digest()[:4]))
    return torch.from_numpy(generator.standard_normal(size)).float()
