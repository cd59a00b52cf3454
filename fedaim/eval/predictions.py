"""Scores a site's predictions against its samples, for either task."""

from collections.abc import Sequence
from pathlib import Path

from fedaim.data.samples import Sample
from fedaim.eval.captions import cider_of_each, score_captions
from fedaim.eval.scores import MAIN_METRIC, Scores
from fedaim.eval.vqa import VqaRule, score_answers
from fedaim.settings.base import Task
from fedaim.storage.files import write_json


def score(
    task: Task,
    samples: Sequence[Sample],
    predictions: Sequence[str],
    metrics: Sequence[str] | None = None,
    exact: bool = True,
    vqa_rule: VqaRule = VqaRule.official,
) -> Scores:
    references = [sample.references for sample in samples]
    if not all(references):
        return Scores(notes=["The test set has no references, so only predictions were written."])
    if task == "captioning":
        return score_captions(references, predictions, metrics, exact)
    return score_answers(references, predictions, [sample.answer_type for sample in samples], vqa_rule)


def main_scores(task: Task, samples: Sequence[Sample], several: Sequence[Sequence[str]]) -> list[float]:
    """The main metric of several models' predictions."""
    if task == "captioning":
        return cider_of_each([sample.references for sample in samples], several)
    return [score(task, samples, predictions).values[MAIN_METRIC[task]] for predictions in several]


def validation_scores(task: Task, samples: Sequence[Sample], predictions: Sequence[str]) -> Scores:
    """The main metric without Java, so that the choice of model does not depend on the machine."""
    return score(task, samples, predictions, ["CIDEr"], exact=False)


def write_predictions(path: Path, task: Task, samples: Sequence[Sample], predictions: Sequence[str]) -> None:
    """In the submission format of the COCO caption or the VQA server."""
    id_key, text_key = ("image_id", "caption") if task == "captioning" else ("question_id", "answer")
    write_json(path, [{id_key: s.id, text_key: text} for s, text in zip(samples, predictions, strict=True)])
