"""Visual question answering: a sample is one question about an image, and its references are people's answers."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from fedaim.data.samples import Sample
from fedaim.data.words import split_words
from fedaim.eval.scores import Scores
from fedaim.eval.task import Scoring, TaskKind
from fedaim.eval.vqa import accuracy, normalise, score_answers
from fedaim.storage.files import write_json

LONGEST_OPENING = 12  # words
FOLDS = 5


class Vqa(TaskKind):
    asks, column, text = True, "answer", "question"
    title, does, pipeline = "Answering questions", "answers questions about images", "visual-question-answering"
    floor = "Guessing from the question alone, by the commonest answer to similar training questions."
    floor_by = "guessing from the question alone"
    meanings: ClassVar[Mapping[str, str]] = {
        "accuracy": "The share of test questions that the model answered as people did, from 0 to 100.",
        "yes/no": "Accuracy on the questions whose answer is yes or no.",
        "number": "Accuracy on the questions whose answer is a number.",
        "other": "Accuracy on the questions whose answer is neither yes, no nor a number.",
        "unanswerable": "Accuracy on the questions that the test file marks as impossible to answer from the image.",
    }

    def score(self, samples: Sequence[Sample], predictions: Sequence[str], how: Scoring) -> Scores:
        references, kinds = [sample.references for sample in samples], [sample.answer_type for sample in samples]
        scores = score_answers(references, predictions, kinds, how.vqa_rule)
        if (train := how.floor_from) is not None:
            questions = [sample.question for sample in samples]
            guesses = guess_without_images(train, questions) if train else guess_from_each_other(samples)
            scores.floor = score_answers(references, guesses, kinds)
        return scores

    def rightness(self, sample: Sample, prediction: str) -> float:
        return accuracy(sample.references, prediction)

    def kind_of(self, sample: Sample) -> str:
        """As the file says, if it does. Otherwise a question is closed if its answer is yes or no."""
        given = sample.answer_type.strip().lower()
        if given in ("closed", "open"):
            return given
        commonest = normalise(max(sample.references, key=sample.references.count))
        return "closed" if given == "yes/no" or commonest in ("yes", "no") else "open"

    def write(self, path: Path, samples: Sequence[Sample], predictions: Sequence[str]) -> None:
        write_json(path, [{"question_id": s.id, "answer": text} for s, text in zip(samples, predictions, strict=True)])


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
