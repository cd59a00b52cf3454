"""Texts as the concept map knows them. A word that is on no public list has no effect on anything here."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from fedaim.aimnet.concept_map import SHORT_ANSWERS, ConceptMap
from fedaim.aimnet.concepts import seeded_vectors
from fedaim.aimnet.map_learning import Examples
from fedaim.data.samples import Sample
from fedaim.data.word_lists import common_words, question_words
from fedaim.features.batches import Batches
from fedaim.features.seen import Seen
from fedaim.models.vocabulary import ConceptIndex

MAP_WEIGHTS = (0.0, 0.2, 0.45, 0.85)  # a site picks one on its validation split
SAMPLES_AT_ONCE, KEPT_PORTIONS = 1_024, 4
_SMALL_WORDS = frozenset("a an the this that these those in of on at to for by with here is are was".split())
_SMALL_WEIGHT, _RAREST = 0.3, 1e-6


class ListedWords:
    def __init__(self, concepts: Sequence[str], feature_width: int) -> None:
        self.words, self._feature_width = [*concepts, *SHORT_ANSWERS], feature_width
        self._index = ConceptIndex(self.words)
        for digit, word in enumerate(SHORT_ANSWERS[2:]):
            self._index.add_form(str(digit), word)

    def entry_of(self, word: str) -> int | None:
        return self._index.find(word)

    def shares(self, texts: Sequence[Sequence[str]]) -> Tensor:
        """(N, entries), for N samples' texts. Each row adds up to 1. The last entry stands for no listed word."""
        rows, entries = [], []
        for row, some in enumerate(texts):
            found = [entry for text in some for entry in set(self._index.find_all(text))] or [len(self.words)]
            rows += [row] * len(found)
            entries += found
        counts = torch.zeros(len(texts), len(self.words) + 1)
        places = torch.tensor(rows, dtype=torch.long), torch.tensor(entries, dtype=torch.long)
        return F.normalize(counts.index_put_(places, torch.ones(()), accumulate=True), p=1, dim=1)

    @cached_property
    def _public(self) -> tuple[ConceptIndex, Tensor]:
        words = list(dict.fromkeys([*self.words, *common_words(), *question_words()]))
        weights = torch.tensor([_SMALL_WEIGHT if word in _SMALL_WORDS else 1.0 for word in words])
        with torch.inference_mode(False):
            return ConceptIndex(words), seeded_vectors(words, self._feature_width) * weights[:, None]

    def questions(self, texts: Sequence[str]) -> Tensor:
        """(N, F): the bag of each question's public words."""
        index, vectors = self._public
        return F.normalize(torch.stack([vectors[sorted(set(index.find_all(text)))].sum(0) for text in texts]), dim=1)

    def images(self, seen: Seen) -> Tensor:
        """(B, F): the whole image and its mean cell, in equal parts, over all of a sample's frames."""
        rows = seen.mean_frame()[..., : self._feature_width].float()
        return as_one_vector(rows[:, 0], rows[:, 1:].mean(1))

    def predict(self, concept_map: ConceptMap, images: Tensor, questions: Sequence[str] = ()) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            asked = self.questions(questions).to(images.device) if questions else None
            return concept_map(concept_map.inputs(images, asked))

    def examples(self, train: Batches) -> list[Examples]:
        images = torch.cat([self.images(seen).half() for seen, _ in train.in_order(64)])
        found: list[Examples] = []
        for places, patients in _whole_patients(train):
            samples = [train.groups[image][number] for image, number in places]
            questions = self.questions([sample.question for sample in samples])
            is_asked = torch.tensor([bool(sample.question) for sample in samples])
            words = self.shares(list(map(_taught, samples))).to_sparse()
            shown, is_kept = images[[image for image, _ in places]], len(found) < KEPT_PORTIONS
            found.append(Examples(shown, questions.half(), is_asked, words, patients, is_kept))
        return found


def as_one_vector(whole: Tensor, mean_cell: Tensor) -> Tensor:
    return F.normalize(whole, dim=1) + F.normalize(mean_cell, dim=1)


def _taught(sample: Sample) -> Sequence[str]:
    """A report names mostly what is not there, so it teaches only the findings that it states."""
    return sample.report.stated if sample.report and sample.report.is_plainly_one else sample.references


def _whole_patients(train: Batches) -> Iterator[tuple[list[tuple[int, int]], Tensor]]:
    """The samples in portions, each as its image and its place there, with its patient's number in the portion."""
    by_patient = defaultdict(list)
    for image, samples in enumerate(train.groups):
        for number, sample in enumerate(samples):
            by_patient[sample.group or train.digests[image]].append((image, number))
    places, patients = list[tuple[int, int]](), list[int]()
    for count, own in enumerate(by_patient.values(), 1):
        patients += [patients[-1] + 1 if patients else 0] * len(own)
        places += own
        if len(places) >= SAMPLES_AT_ONCE or count == len(by_patient):
            yield places, torch.tensor(patients)
            places, patients = [], []


def swayed(own: Tensor, shares: Tensor, predicted: Tensor, weight: Tensor) -> Tensor:
    """Log-probabilities of texts, moved so that the listed words that they expect come near those `predicted`.

    own is (N, texts), shares (texts, columns) and predicted (N, columns). Texts with the same listed words keep their
    odds, so the site's own wording decides among them.
    """
    shares = F.normalize(shares, p=1, dim=1)
    with torch.autocast(own.device.type, enabled=False):
        expected = F.normalize(own.exp() @ shares, p=1, dim=1).clamp(min=_RAREST)
        return (own + weight * (predicted - expected.log()) @ shares.T).log_softmax(1)
