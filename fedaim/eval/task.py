"""The seam of a task: how its samples are read, scored and shown. Each task is one module of `fedaim.tasks`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from fedaim.data.reading import Reading
from fedaim.data.samples import Sample
from fedaim.eval.scores import Scores
from fedaim.eval.vqa import VqaRule
from fedaim.settings.base import Task
from fedaim.settings.catalog import definition_of


@dataclass(frozen=True)
class Scoring:
    metrics: Sequence[str] | None = None  # of those that take time, only these
    exact: bool = True  # without it, nothing needs Java
    vqa_rule: VqaRule = VqaRule.official
    floor_from: Sequence[Sample] | None = None  # training samples; with none at hand, the test samples stand in


class TaskKind(Reading, ABC):
    title: ClassVar[str]  # "Writing captions"
    does: ClassVar[str]  # completes "This model ..."
    pipeline: ClassVar[str]  # Hugging Face's name for it
    floor: ClassVar[str]  # what the floor is, for a reader
    floor_by: ClassVar[str]  # the same in a few words
    meanings: ClassVar[Mapping[str, str]]  # of its metrics
    rightness_is: ClassVar[str] = ""  # what `rightness` measures, unless that is plain
    has_slices: ClassVar[bool] = True  # the mean of `Scores.each` over some samples is their score

    @abstractmethod
    def score(self, samples: Sequence[Sample], predictions: Sequence[str], how: Scoring) -> Scores:
        """Every sample has references. With `how.floor_from`, the scores come with their floor."""

    def main_scores(self, samples: Sequence[Sample], several: Sequence[Sequence[str]]) -> list[float]:
        """The main metric of several models' predictions."""
        every = (self.score(samples, predictions, Scoring()).each for predictions in several)
        return [sum(each) / max(1, len(each)) for each in every]

    @abstractmethod
    def rightness(self, sample: Sample, prediction: str) -> float:
        """From 0 to 1. A model's confidence is calibrated to this."""

    def kind_of(self, sample: Sample) -> str | None:
        """A task's own way to break a score down."""
        return None

    def mistakes(self, sample: Sample, prediction: str) -> dict[str, list[str]]:
        """For an example in a report, by "missed" and "invented"."""
        return {}

    @abstractmethod
    def write(self, path: Path, samples: Sequence[Sample], predictions: Sequence[str]) -> None:
        """To a JSON file, in the form that the field's tools read."""


def task_of(task: Task) -> TaskKind:
    found: TaskKind = definition_of(task)
    return found
