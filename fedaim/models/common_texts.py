"""Which of a model's words, answers and captions two groups or more had. Only those may be in an export."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from heapq import nlargest
from typing import TypeVar

from fedaim.data.samples import Sample
from fedaim.data.word_lists import question_words
from fedaim.data.words import split_words
from fedaim.features.batches import Batches
from fedaim.models.aimnet_input import vocabulary_of
from fedaim.models.building import public_answers, public_words, texts_of
from fedaim.models.spec import ModelSpec
from fedaim.models.vocabulary import Vocabulary

Cohorts = Sequence[Sequence[Sample]]  # the training samples of each group
T = TypeVar("T", bound=Hashable)


def cohorts_of(train: Batches) -> Cohorts:
    found: dict[str, list[Sample]] = defaultdict(list)
    for owner, samples in zip(train.owners, train.groups, strict=True):
        found[owner] += samples
    return list(found.values())


def in_several(cohorts: Cohorts, items_of: Callable[[Sequence[Sample]], Iterable[T]]) -> set[T]:
    once, again = set[T](), set[T]()
    for samples in cohorts:
        items = set(items_of(samples))
        again |= items & once
        once |= items
    return again


def longest_of_several(lengths: Iterable[int]) -> int:
    """Of each group's longest text."""
    return nlargest(2, [*lengths, 1, 1])[1]


def common_answers(answers: Sequence[str], cohorts: Cohorts) -> list[str]:
    common = in_several(cohorts, lambda samples: (a.casefold() for s in samples if s.question for a in s.references))
    return [answer for answer in answers if answer.casefold() in common]


def common_spec(spec: ModelSpec, cohorts: Cohorts) -> ModelSpec | None:
    """Public words stay, as every model has them. None if the model would be left with nothing to say."""
    cohorts = [[sample for sample in samples if bool(sample.question) == (spec.task == "vqa")] for samples in cohorts]
    vocabulary = vocabulary_of(spec)
    public = {*public_words(spec.concepts), *question_words()}

    def spelled(samples: Sequence[Sample]) -> list[list[int]]:
        return [vocabulary.encode(text) for text in texts_of(spec.task, samples)]

    def in_words(samples: Sequence[Sample]) -> list[tuple[str, ...]]:
        return [_words_of(text) for text in texts_of(spec.task, samples)]

    kept = spec.model_copy()
    if spec.words:
        used = in_several(cohorts, lambda samples: (token for text in spelled(samples) for token in text))
        kept.words = [word for word in spec.words if vocabulary.find(word) in used or word.lower() in public]
        kept.home_words = len(set(spec.words[len(spec.words) - spec.home_words :]).intersection(kept.words))
        kept.object_names = [name for name in spec.object_names if any(map(Vocabulary(kept.words).find, name))]
    if spec.question_words:
        asked = public | in_several(cohorts, lambda samples: (word for text in in_words(samples) for word in text))
        kept.question_words = [word for word in spec.question_words if word in asked]
    if spec.phrases:
        written = in_several(cohorts, in_words)
        kept.phrases = [phrase for phrase in spec.phrases if _words_of(phrase) in written]
    if spec.task == "captioning":
        lengths = (max(map(len, spelled(samples)), default=0) for samples in cohorts)
        kept.max_length = min(spec.max_length, longest_of_several(lengths))
        return kept if kept.words and (kept.object_names or not spec.object_names) else None
    # A shared decoder has the public answers first. A gap among them would show what one group had.
    first = public_answers(spec.concepts)
    first = first if spec.answers[: len(first)] == first else []
    own = common_answers(spec.answers[len(first) :], cohorts)
    kept.answers = first + own
    kept.home_answers = len(set(spec.answers[len(spec.answers) - spec.home_answers :]).intersection(own))
    return kept if kept.answers else None


def _words_of(text: str) -> tuple[str, ...]:
    return tuple(split_words(text.casefold()))
