"""The confidence below which a model says that it is unsure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedaim.errors import FedaimError
from fedaim.machine.terminal import log
from fedaim.settings.base import Task
from fedaim.training.calibration import Calibration
from fedaim.training.confidence import FEWEST_ANSWERED


@dataclass(frozen=True)
class Threshold:
    confidence: float
    reason: str


def thresholds_for(
    calibration: Calibration, tasks: Sequence[Task], accuracy: float | None, folder: Path
) -> dict[Task, Threshold]:
    """`accuracy`, in percent, is for the model's own task. Without one, an answer must be likelier right than wrong."""
    found: dict[Task, Threshold] = {}
    if "vqa" in calibration.confidence:
        found["vqa"] = Threshold(0.5, "the model is unsure, and is likelier wrong than right")
    if accuracy is None:
        return found
    if not 1 < accuracy <= 100:
        raise FedaimError(f"--accuracy: {accuracy:g} is not a percentage above 1. Write one like 85.")
    if (confidence := calibration.confidence.get(tasks[0])) is None:
        raise FedaimError(
            f"{folder}: is not calibrated, so no threshold can be found. An earlier release trained it, or its "
            "validation split is too small. Train it again, or leave --accuracy out."
        )
    if (level := confidence.level_for(accuracy)) is None:
        best = math.floor(confidence.best_accuracy)
        raise FedaimError(
            f"{folder}: no threshold reaches an accuracy of {accuracy:g}% on its {confidence.samples:,} validation "
            "samples. "
            + (f"Ask for {best} or less." if best > 1 else f"It takes at least {FEWEST_ANSWERED}, with some right.")
        )
    log.info(
        "For an accuracy of %g%%, the model needs a confidence of %.0f%%. %.0f%% of its validation samples reach that, "
        "and those are %.0f%% right.",
        *(accuracy, 100 * level.confidence, level.answered, level.accuracy),
    )
    reason = f"the model is too unsure for an accuracy of {accuracy:g}%"
    return found | {tasks[0]: Threshold(level.confidence - 1e-9, reason)}
