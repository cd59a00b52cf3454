"""Runs a trained model over a test set."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedaim.data.dataset import load_test_set
from fedaim.data.skips import log_skipped
from fedaim.eval.assessment import assess
from fedaim.eval.predictions import score
from fedaim.eval.results import Assessment
from fedaim.eval.task import Scoring, task_of
from fedaim.eval.vqa import VqaRule
from fedaim.features.batches import Batches
from fedaim.inference.model import Model
from fedaim.machine.terminal import log
from fedaim.settings.data import DataSettings
from fedaim.storage.files import write_json
from fedaim.storage.formats import ASSESSMENT


def evaluate(
    model: Model, data: DataSettings, out: Path, shuffle_images: bool = False, rule: VqaRule = VqaRule.official
) -> tuple[dict[str, float], Assessment]:
    """Write predictions.json, scores.json and assessment.json. Shuffling shows what the images are worth."""
    dataset = load_test_set(data, model._view)
    log_skipped(data.test[0].name, dataset.skipped)
    cache = model._cache
    cache.fill(dataset)
    test = Batches.of(dataset, "test", cache)
    if shuffle_images:
        order = np.random.default_rng(0).permutation(len(test))
        other = dict(zip(order, np.roll(order, 1), strict=True))  # a cycle: no image keeps its place
        test = replace(test, digests=[test.digests[other[i]] for i in range(len(test))])
    predictions = model._model.predict_all(test)
    task_of(data.task).write(out / "predictions.json", test.samples, predictions)
    scores = score(data.task, test.samples, predictions, Scoring(vqa_rule=rule, floor_from=()))
    for note in scores.notes:
        log.warning("%s", note)
    write_json(out / "scores.json", scores.values)
    assessment = assess(data.task, test.samples, scores)
    ASSESSMENT.write(out / "assessment.json", assessment.model_dump())
    return scores.values, assessment
