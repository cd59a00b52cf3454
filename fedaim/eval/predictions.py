"""Scores a site's predictions against its samples, for any task."""

from collections.abc import Sequence

from fedaim.data.samples import Sample
from fedaim.eval.scores import Scores
from fedaim.eval.task import Scoring, task_of
from fedaim.settings.base import Task
from fedaim.settings.catalog import main_metric


def score(task: Task, samples: Sequence[Sample], predictions: Sequence[str], how: Scoring | None = None) -> Scores:
    if not all(sample.references for sample in samples):
        return Scores(notes=["The test set has no references, so only predictions were written."])
    return task_of(task).score(samples, predictions, how or Scoring())


def validation_scores(task: Task, samples: Sequence[Sample], predictions: Sequence[str]) -> Scores:
    """The main metric without Java, so that the choice of model does not depend on the machine."""
    return score(task, samples, predictions, Scoring([main_metric(task)], exact=False))
