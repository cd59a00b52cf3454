"""Concept words in a backbone's text space. Each is embedded once, whichever lists it comes in."""

import hashlib
from collections.abc import Sequence

import numpy as np

from fedaim.features.backbones import Backbone
from fedaim.features.cache import FeatureStore
from fedaim.machine.products import fast_products
from fedaim.machine.terminal import in_batches

LONGEST_START = 2_000  # words; the search takes the square of this


def word_vectors(backbone: Backbone, words: Sequence[str]) -> np.ndarray:
    """(words, width) in float16. The cache has a file for the whole list, and one for each word as a list of one."""
    store = FeatureStore(backbone.key)
    if store.holds(whole := _digest(words)):
        return store.read(whole)
    # A list that this one extends may be there without its single words, from a release that kept none.
    starts = (_digest(words[:count]) for count in range(min(len(words), LONGEST_START), 1, -1))
    known = next((store.read(start) for start in starts if store.holds(start)), ())
    rest = words[len(known) :]
    missing = [word for word in rest if not store.holds(_digest([word]))]
    for batch in in_batches(missing, 4 * backbone.batch_size, "Embedding concept words"):
        with fast_products():
            vectors = backbone.embed_words(batch)
        for word, vector in zip(batch, vectors, strict=True):
            store.put(_digest([word]), vector[None])
    store.put(whole, np.stack([*known, *(store.read(_digest([word]))[0] for word in rest)]))
    return store.read(whole)


def _digest(words: Sequence[str]) -> str:
    return hashlib.sha256("\n".join(["words", *words]).encode()).hexdigest()
