"""All that a model says of one image."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from PIL.Image import Image

from fedaim.features.seen import Seen


@dataclass
class Result:
    question: str  # empty for a caption
    text: str  # only a guess if `unsure` is set
    confidence: float | None  # None for a caption of a model that is not calibrated
    calibrated: bool
    unsure: str | None  # why the model cannot say
    likeliest: dict[str, float]  # answers and their probabilities
    labels: dict[str, float]  # the probability of each label or finding that the model knows
    look: Callable[[], Image] = field(repr=False, compare=False)
    _features: Seen = field(repr=False, compare=False)
    _find_concepts: Callable[[], list[str]] = field(repr=False, compare=False)

    @cached_property
    def concepts(self) -> list[str]:
        """Those that the model found in the image and that bore on the text, the weightiest first."""
        return self._find_concepts()

    def as_json(self) -> dict[str, Any]:
        top = [{"answer": answer, "probability": chance} for answer, chance in self.likeliest.items()]
        said: dict[str, Any] = (
            {"question": self.question, "answer": self.text, "top": top} if self.question else {"caption": self.text}
        )
        said |= {"labels": self.labels} if self.labels else {}
        return said | {name: getattr(self, name) for name in ("unsure", "confidence", "calibrated", "concepts")}


def worded(text: str, unsure: str | None) -> str:
    """A refusal comes first, and the guess after it."""
    return text if unsure is None else f"I cannot say: {unsure}. My guess: {text}"
