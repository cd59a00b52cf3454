"""Whether a model's confidence means what it says."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

BINS, LEVELS = 10, 100


class Level(BaseModel):
    """What comes of answering only from this confidence up."""

    confidence: float  # from 0 to 1
    answered: float  # percent
    accuracy: float


class Bin(BaseModel):
    samples: int
    stated: float  # percent
    real: float


class Reliability(BaseModel):
    """On a test split, in points."""

    calibrated: bool
    calibration_error: float  # the mean gap between stated and real, over ten bins of equal width
    surer_half: float  # the accuracy of the half with the higher confidence
    unlike: float  # the share of samples whose image or question was found unlike the training ones
    bins: list[Bin]
    levels: list[Level]


def levels_of(confidences: Sequence[float], right: Sequence[float], count: int = LEVELS) -> list[Level]:
    """The surest first. Samples of equal confidence are never parted."""
    sure, scores = np.array(confidences), np.array(right)
    cuts = np.unique(np.quantile(sure, np.arange(count) / count, method="higher"))[::-1]
    return [Level(confidence=cut, answered=_points(sure >= cut), accuracy=_points(scores[sure >= cut])) for cut in cuts]


def reliability_of(
    confidences: Sequence[float], right: Sequence[float], are_unlike: Sequence[bool], calibrated: bool
) -> Reliability:
    sure, scores = np.array(confidences), np.array(right)
    places = (sure * BINS).astype(int).clip(max=BINS - 1)
    members = [places == place for place in np.unique(places)]
    bins = [Bin(samples=own.sum(), stated=_points(sure[own]), real=_points(scores[own])) for own in members]
    return Reliability(
        calibrated=calibrated,
        calibration_error=sum(one.samples * abs(one.stated - one.real) for one in bins) / len(sure),
        surer_half=_points(scores[np.argsort(-sure, kind="stable")[: (len(sure) + 1) // 2]]),
        unlike=_points(np.array(are_unlike)),
        bins=bins,
        levels=levels_of(confidences, right, 20),
    )


def _points(shares: np.ndarray) -> float:
    return round(100 * float(shares.mean()), 4)
