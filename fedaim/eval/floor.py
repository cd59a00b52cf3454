"""The no-image floor: answers guessed from the wording of the question alone."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from fedaim.data.samples import Sample
from fedaim.data.words import split_words

LONGEST_OPENING = 12  # words
FOLDS = 5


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


def guess_from_each_other(test: Sequence[Sample]) -> list[str]:
    """Where the training questions are not at hand, those about the test set's other images stand in."""
    fold_of = {image: place % FOLDS for place, image in enumerate(dict.fromkeys(sample.image for sample in test))}
    guesses = [
        iter(
            guess_without_images(
                [sample for sample in test if fold_of[sample.image] != fold],
                [sample.question for sample in test if fold_of[sample.image] == fold],
            )
        )
        for fold in range(FOLDS)
    ]
    return [next(guesses[fold_of[sample.image]]) for sample in test]


def _openings(question: str) -> list[tuple[str, ...]]:
    """From the longest down to the empty one."""
    words = tuple(split_words(question.lower())[:LONGEST_OPENING])
    return [words[:length] for length in range(len(words), -1, -1)]
