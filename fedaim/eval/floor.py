"""The no-image floor: answers guessed from the wording of the question alone."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from fedaim.data.samples import Sample
from fedaim.data.words import split_words

LONGEST_OPENING = 12  # words


def guess_without_images(train: Sequence[Sample], questions: Sequence[str]) -> list[str]:
    """For each question, the commonest answer to the training questions that begin most like it."""
    answers: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for sample in train:
        if sample.references:
            commonest = max(sample.references, key=sample.references.count)
            for opening in _openings(sample.question):
                answers[opening][commonest.lower()] += 1
    usual = {opening: given.most_common(1)[0][0] for opening, given in answers.items()}
    return [next((usual[o] for o in _openings(question) if o in usual), "") for question in questions]


def _openings(question: str) -> list[tuple[str, ...]]:
    """From the longest down to the empty one."""
    words = tuple(split_words(question.lower())[:LONGEST_OPENING])
    return [words[:length] for length in range(len(words), -1, -1)]
