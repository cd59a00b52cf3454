"""CIDEr-D as a training reward. pycocoevalcap's scorer would take word rarity from each batch, and be slow."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

Text = tuple[Hashable, ...]
LONGEST, LENGTH_SIGMA = 4, 6.0


class _Vector(NamedTuple):
    weights: dict[Text, float]
    norms: list[float]  # for each length of n-gram
    length: int


class CiderReward:
    def __init__(self, corpus: Sequence[Iterable[Text]]) -> None:
        """`corpus` holds each image's references, and sets how rare each n-gram is."""
        self._log_images = math.log(len(corpus))
        images = Counter(gram for texts in corpus for gram in {gram for text in texts for gram in _grams(text)})
        self._rarity = {gram: self._log_images - math.log(count) for gram, count in images.items() if count > 1}

    def __call__(self, candidates: Iterable[Text], references: Sequence[Text]) -> list[float]:
        truths = [self._vector(text) for text in references]
        vectors = map(self._vector, candidates)
        return [10 * sum(_likeness(vector, truth) for truth in truths) / len(truths) for vector in vectors]

    def totals(self, candidates: Iterable[Text], images: Iterable[Sequence[Text]]) -> list[float]:
        """Of each candidate, if it were written for all these images."""
        truths = [(self._vector(text), len(texts)) for texts in images for text in texts]
        return [sum(_likeness(one, truth) / count for truth, count in truths) for one in map(self._vector, candidates)]

    def nearness_to_mean(self, candidates: Iterable[Text], references: Iterable[Text]) -> list[float]:
        """About as `totals` would rank them, in a time that grows with the texts and not with their pairs."""
        mean: dict[Text, float] = defaultdict(float)
        for truth in map(self._vector, references):
            for gram, weight in truth.weights.items():
                mean[gram] += weight / truth.norms[len(gram) - 1] * (gram in self._rarity)
        vectors = map(self._vector, candidates)
        return [sum(w / one.norms[len(gram) - 1] * mean[gram] for gram, w in one.weights.items()) for one in vectors]

    def _vector(self, text: Text) -> _Vector:
        weights = {gram: count * self._rarity.get(gram, self._log_images) for gram, count in _grams(text).items()}
        squares = [1e-30] * LONGEST
        for gram, weight in weights.items():
            squares[len(gram) - 1] += weight**2
        return _Vector(weights, [square**0.5 for square in squares], len(text))


def _grams(text: Text) -> Counter[Text]:
    return Counter(text[i : i + n] for n in range(1, LONGEST + 1) for i in range(len(text) - n + 1))


def _likeness(candidate: _Vector, truth: _Vector) -> float:
    cosines = 0.0
    for gram in candidate.weights:
        if weight := truth.weights.get(gram):
            n = len(gram) - 1
            cosines += min(candidate.weights[gram], weight) * weight / (candidate.norms[n] * truth.norms[n])
    return cosines / LONGEST * math.exp(-((candidate.length - truth.length) ** 2) / (2 * LENGTH_SIGMA**2))
