"""For a site whose captions recur: picks the one of its own captions that is expected to score best.

Two ridge regressions weigh those captions: one from the image, and one from listed words. The second turns what the
concept map knows, and the first did not, into the site's own wording. It all stays at home.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.concept_map import ConceptMap
from fedaim.data.samples import Sample
from fedaim.data.words import split_words
from fedaim.features.batches import Batches
from fedaim.models.listed_words import ListedWords

MOST_PHRASES = 2_000
RECURRING_SHARE = 0.2  # of a site's captions. It is about a half for aerial photographs, and 1% for everyday ones
IMAGE_RIDGE, WORD_RIDGE = 1.0, 0.1
LONGEST_GRAM, LENGTH_SIGMA = 4, 6.0  # as in CIDEr-D


def phrases_of(samples: Sequence[Sample]) -> list[str]:
    """The commonest captions, as first written. Empty unless enough of them are also written for other patients."""
    spellings, patients = dict[str, str](), defaultdict(set)
    texts = [(_key(text), text, sample.group or sample.image) for sample in samples for text in sample.references]
    for key, text, patient in texts:
        spellings.setdefault(key, text)
        patients[key].add(patient)
    kept = sorted(filter(None, patients), key=lambda key: -len(patients[key]))[:MOST_PHRASES]
    recurring = {key for key in kept if len(patients[key]) > 1}
    is_worth_it = sum(key in recurring for key, _, _ in texts) >= RECURRING_SHARE * len(texts)
    return [spellings[key] for key in kept] if is_worth_it else []


def _key(text: str) -> str:
    return " ".join(split_words(text.casefold()))


class Phrasebook(nn.Module):
    centre: Tensor
    by_image: Tensor
    by_words: Tensor
    writers_share: Tensor  # how much the decoder's own caption counts. At 1 it is always taken

    def __init__(self, phrases: Sequence[str], listed: ListedWords, concept_map: ConceptMap) -> None:
        super().__init__()
        self.phrases, self.listed = phrases, listed
        self.register_buffer("centre", torch.zeros_like(concept_map.centre))
        self.register_buffer("by_image", torch.zeros(len(phrases), len(self.centre) + 1))
        self.register_buffer("by_words", torch.zeros(len(phrases), concept_map.weight.shape[1]))
        self.register_buffer("writers_share", torch.ones(()))

    @torch.no_grad()
    def fit(self, train: Batches, concept_map: ConceptMap) -> None:
        device, rows = self.centre.device, {_key(text): row for row, text in enumerate(self.phrases)}
        images = torch.cat([self.listed.images(features) for features, _ in train.in_order(64)]).to(device)
        uses = [
            (image, rows[key], 1 / len(group[0].references))
            for image, group in enumerate(train.groups)
            for key in map(_key, group[0].references)
            if key in rows
        ]
        places, shares = [use[:2] for use in uses], [use[2] for use in uses]
        written = _sparse(places, shares, (len(images), len(self.phrases))).to(device)
        self.centre.copy_(F.normalize(images, dim=1).mean(0))
        self.by_image.copy_(_ridge(self._inputs(images), written, IMAGE_RIDGE))
        words = written @ self._words(concept_map)
        self.by_words.copy_(F.pad(_ridge(words, written, WORD_RIDGE), (0, self.by_words.shape[1] - words.shape[1])))

    def choose(self, images: Tensor, written: Sequence[str], concept_map: ConceptMap, weight: Tensor) -> list[str]:
        """For each image, a phrase or the caption that the decoder has `written`."""
        with torch.autocast(images.device.type, enabled=False):
            chances = self._inputs(images) @ self.by_image.T  # (B, phrases)
            if weight:
                news = self.listed.predict(concept_map, images).exp() - chances @ self._words(concept_map)
                chances += weight * news @ self.by_words[:, : news.shape[1]].T
            chances, share = chances.cpu(), float(self.writers_share)
            near = self._likeness(written)
            of_phrases = (1 - share) * chances @ self._among_phrases + share * near
            of_written = (1 - share) * (chances * near).sum(1) + share
        best = of_phrases.max(1)
        pairs = zip(written, best.indices.tolist(), (of_written > best.values).tolist(), strict=True)
        return [own if is_better else self.phrases[row] for own, row, is_better in pairs]

    def _inputs(self, images: Tensor) -> Tensor:
        return F.pad(F.normalize(F.normalize(images, dim=1) - self.centre, dim=1), (0, 1), value=1)

    def _words(self, concept_map: ConceptMap) -> Tensor:
        """(phrases, columns)"""
        return F.normalize(self._shares.to(self.centre.device)[:, concept_map.columns], p=1, dim=1)

    @cached_property
    def _shares(self) -> Tensor:
        return self.listed.shares([[text] for text in self.phrases])

    @cached_property
    def _grams(self) -> dict[tuple[str, ...], tuple[int, float]]:
        """Each n-gram of the phrases: its number and its rarity."""
        counts = Counter(gram for text in self.phrases for gram in _grams_of(text))
        return {gram: (i, math.log((1 + len(self.phrases)) / count)) for i, (gram, count) in enumerate(counts.items())}

    @cached_property
    def _among_phrases(self) -> Tensor:
        return self._likeness(self.phrases)

    @cached_property
    def _phrase_vectors(self) -> tuple[Tensor, Tensor]:
        return self._vectors(self.phrases)

    @torch.inference_mode(False)  # in that mode, sparse indexing fails on several threads
    def _likeness(self, texts: Sequence[str]) -> Tensor:
        """(texts, phrases), from 0 to 1: about the CIDEr-D of one against the other."""
        (vectors, lengths), (phrases, phrase_lengths) = self._vectors(texts), self._phrase_vectors
        parts = (vectors.index_select(0, rows).to_dense() for rows in torch.arange(len(texts)).split(64))
        cosines = torch.cat([(phrases @ part.T).T for part in parts]) / LONGEST_GRAM
        return cosines * torch.exp(-((lengths[:, None] - phrase_lengths) ** 2) / (2 * LENGTH_SIGMA**2))

    def _vectors(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Sparse, with a length of 1 for each size of n-gram; and the texts' numbers of words."""
        places, values, unseen = [], [], (-1, math.log(1 + len(self.phrases)))
        for row, text in enumerate(texts):
            found = [(len(gram), count, *self._grams.get(gram, unseen)) for gram, count in _grams_of(text).items()]
            squares = [
                sum((c * rarity) ** 2 for n, c, _, rarity in found if n == size) for size in range(LONGEST_GRAM + 1)
            ]
            places += [(row, column) for _, _, column, _ in found if column >= 0]
            values += [count * rarity / squares[n] ** 0.5 for n, count, column, rarity in found if column >= 0]
        lengths = torch.tensor([len(split_words(text)) for text in texts])
        return _sparse(places, values, (len(texts), len(self._grams))), lengths


def _grams_of(text: str) -> Counter[tuple[str, ...]]:
    words = tuple(split_words(text.casefold()))
    return Counter(words[i : i + n] for n in range(1, LONGEST_GRAM + 1) for i in range(len(words) - n + 1))


def _sparse(places: Sequence[Sequence[int]], values: Sequence[float], shape: tuple[int, int]) -> Tensor:
    indices = torch.tensor(places, dtype=torch.long).view(-1, 2).T
    return torch.sparse_coo_tensor(indices, torch.tensor(values), shape, check_invariants=True).coalesce()


def _ridge(inputs: Tensor, wanted: Tensor, strength: float) -> Tensor:
    """inputs (N, width) and sparse wanted (N, outputs) > (outputs, width)"""
    gram = inputs.T @ inputs + strength * torch.eye(inputs.shape[1], device=inputs.device)
    return torch.linalg.solve(gram, wanted.T @ inputs, left=False)
