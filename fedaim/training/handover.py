"""What an export needs of a site's data, worked out while that is at hand: the texts that may stay, and the score."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedaim.eval.assessment import assess
from fedaim.eval.predictions import score
from fedaim.eval.reliability import Reliability
from fedaim.eval.results import Assessment
from fedaim.eval.scores import Scores
from fedaim.eval.task import Scoring
from fedaim.models.folder import weights_id
from fedaim.models.pruning import common_description, pruned
from fedaim.models.seam import LocalModel
from fedaim.settings.base import Task
from fedaim.settings.catalog import main_metric
from fedaim.storage.formats import HANDOVER
from fedaim.training.calibration import Calibration, SiteData, check_belongs, reliability
from fedaim.training.confidence import Confidence

FILE = "export.json"
Scored = Mapping[Task, tuple[Sequence[str], Scores]]  # a model's test predictions, and their scores


class Tested(BaseModel):
    """The fields of a `ClientResult` that pruning changes."""

    test: dict[str, float]
    by_image: list[tuple[float, int]]
    assessment: Assessment
    reliability: Reliability | None


class Handover(BaseModel):
    description: dict[str, Any] | None  # of the pruned model. None if it would have nothing to say
    confidence: dict[Task, Confidence] = {}
    tested: Tested | None = None  # None if nothing is pruned, so that the run's own scores hold

    @classmethod
    def of(cls, model: LocalModel, decoder: str, data: SiteData, calibration: Calibration, known: Scored) -> "Handover":
        description = common_description(model, decoder, data.train)
        if description is None or (smaller := pruned(model, decoder, description)) is model:
            return cls(description=description, confidence=calibration.confidence)
        calibration = calibration.refitted(smaller, data)
        tested = _tested(smaller, data, calibration, known)
        return cls(description=description, confidence=calibration.confidence, tested=tested)

    def save(self, folder: Path) -> None:
        HANDOVER.write(folder / FILE, {"weights_sha256": weights_id(folder), **self.model_dump()})

    @classmethod
    def load(cls, folder: Path) -> "Handover | None":
        if not (folder / FILE).exists():
            return None
        check_belongs(folder / FILE, HANDOVER.read(folder / FILE))
        return HANDOVER.read_as(cls, folder / FILE)


def _tested(model: LocalModel, data: SiteData, calibration: Calibration, known: Scored) -> Tested:
    """Captions that differ from the known ones get CIDEr alone: the other metrics are slow."""
    found = []
    for task, test in data.held_out(model, "test").items():
        said = calibration.of_all(model, test)
        texts, (before, scores) = [one.text for one in said], known.get(task, (None, Scores()))
        train = [sample for sample in data.train.samples if model.task_for(sample.question) == task]
        how = Scoring([main_metric(task)], floor_from=train)
        found.append((test, said, scores if texts == before else score(task, test.samples, texts, how)))
    test, said, scores = found[0]
    each, bare = iter(scores.each), [replace(sample, columns={}) for sample in test.samples]
    return Tested(
        test={metric: value for *_, own in found for metric, value in own.values.items()},
        by_image=[(sum(islice(each, len(group))), len(group)) for group in test.groups] if scores.each else [],
        assessment=assess(model.tasks[0], bare, scores),
        reliability=reliability(model.tasks[0], test.samples, said),
    )
