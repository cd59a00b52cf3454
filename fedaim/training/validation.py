"""A model's validation score, image by image, so that two models can be told apart from luck."""

from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from fedaim.eval.assessment import group_numbers
from fedaim.eval.intervals import bootstrap, by_group
from fedaim.eval.predictions import validation_scores
from fedaim.eval.scores import MAIN_METRIC
from fedaim.features.batches import Batches
from fedaim.models.seam import PREDICTION_BATCH, LocalModel
from fedaim.settings.base import Task

FEWEST_IMAGES = 10  # with fewer, a bootstrap is far too sure of itself


@dataclass(frozen=True)
class Validated:
    score: float
    by_image: np.ndarray  # (images, 2): the summed score and the number of samples. A patient counts as one image

    @classmethod
    def of(cls, model: LocalModel, task: Task, validation: Batches) -> "Validated":
        scores = validation_scores(task, validation.samples, model.predict_all(validation, quick=True))
        each, groups = iter(scores.each), validation.groups if scores.each else []
        by_image = [(sum(islice(each, len(group))), len(group)) for group in groups]
        numbers = group_numbers(validation.samples) if by_image else []
        return cls(scores.values.get(MAIN_METRIC[task], 0.0), by_group(by_image, numbers))

    def clearly_beats(self, other: "Validated") -> bool:
        """Whether the 95% interval of the difference, on the same images, lies above zero."""
        gains = self.by_image - other.by_image * [1, 0]
        return len(gains) >= FEWEST_IMAGES and bootstrap(gains)[0] > 0


@torch.no_grad()
def validation_loss(model: LocalModel, validation: Batches) -> float:
    torch.manual_seed(0)  # a loss may draw some of an image's texts, and must draw the same each time
    batches = validation.in_order(PREDICTION_BATCH)
    total = sum(
        len(groups) * float(model.eval().loss(features.to(model.device), groups)) for features, groups in batches
    )
    return total / len(validation)
