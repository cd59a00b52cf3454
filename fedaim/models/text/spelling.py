"""Vectors that follow from a text's spelling alone. They need no download, and work in any script."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedaim.data.words import split_words

WIDTH = 256
COLUMNS_PER_FEATURE = 4  # so that two features hardly ever have all their columns in common


def spelling_vectors(texts: Sequence[str]) -> Tensor:
    """(texts, WIDTH) unit vectors. Texts are close if they have words in common."""
    vectors = np.zeros((len(texts), WIDTH), np.float32)
    for vector, text in zip(vectors, texts, strict=True):
        for feature in _features(text.casefold()):
            digest = zlib.crc32(feature.encode())
            for _ in range(COLUMNS_PER_FEATURE):
                digest = (digest * 1_664_525 + 1_013_904_223) % 2**32
                vector[(digest >> 16) % WIDTH] += 1 if digest >> 31 else -1
    return F.normalize(torch.from_numpy(vectors), dim=-1)


def _features(text: str) -> Iterator[str]:
    """The whole text counts too: it tells "+" from "-", which hold no word."""
    words = split_words(text)
    yield f"<{text}>"
    yield from words
    yield from map(" ".join, pairwise(words))
