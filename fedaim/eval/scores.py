"""What a scorer returns."""

from dataclasses import dataclass, field

from pydantic import BaseModel

SLOW_METRICS = ("METEOR", "SPICE")  # each starts a large Java program


class LabelScore(BaseModel):
    """Of one label or finding, in points."""

    positives: int  # the test samples that have it
    F1: float
    precision: float
    recall: float
    F1_floor: float  # of always stating it
    AUROC: float | None = None  # its floor is 50
    denied: float | None = None  # of the references that deny it, the share whose prediction does too
    in_mean: bool = True


@dataclass
class Scores:
    values: dict[str, float] = field(default_factory=dict)  # points: x 100
    each: list[float] = field(default_factory=list)  # the main metric of every sample; its mean is the score
    notes: list[str] = field(default_factory=list)  # what is missing, or not exactly comparable
    floor: "Scores | None" = None  # of predicting without the images
    labels: dict[str, LabelScore] = field(default_factory=dict)
    different_texts: int | None = None  # among the captions
