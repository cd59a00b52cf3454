"""From a model's own probability to the chance that it is right, and how sure it must be to reach an accuracy."""

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import BaseModel

from fedaim.eval.reliability import Level, levels_of

FEWEST_SAMPLES = 10
FEWEST_ANSWERED = 20  # a threshold that fewer validation samples reach shows nothing
PRIOR = 1.0  # how strongly the fit is drawn to the model's own probability
_TINY = 1e-6


class Confidence(BaseModel):
    """Platt's scaling: a straight line in log-odds."""

    slope: float
    shift: float
    samples: int
    levels: list[Level]  # on the validation split

    @classmethod
    def fitted(cls, chances: Sequence[float], rightness: Sequence[float]) -> "Confidence | None":
        if len(chances) < FEWEST_SAMPLES:
            return None
        from scipy.optimize import minimize

        odds, count = _log_odds(chances), len(chances)
        wanted = (np.array(rightness) * count + 0.5) / (count + 1)  # a few samples never prove certainty

        def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
            logits = line[0] * odds + line[1]
            errors, away = _chance(logits) - wanted, (line - (1, 0)) * (PRIOR, PRIOR / 10)
            total = (np.logaddexp(0, logits) - wanted * logits).sum() + away @ (line - (1, 0)) / 2
            return total, np.array([errors @ odds, errors.sum()]) + away

        slope, shift = minimize(loss, (1, 0), jac=True, method="L-BFGS-B", bounds=[(0, None), (None, None)]).x.round(4)
        levels = levels_of(_chance(slope * odds + shift).tolist(), rightness)
        return cls(slope=slope, shift=shift, samples=count, levels=levels)

    def of(self, chance: float) -> float:
        return float(_chance(self.slope * _log_odds([chance]) + self.shift)[0])

    def of_all(self, ranked: Mapping[str, float]) -> dict[str, float]:
        """The runners-up share what the first leaves, in their old proportions, and never pass it."""
        (best, chance), *others = ranked.items()
        sure, rest = self.of(chance), max(1 - chance, sum(other for _, other in others), _TINY)
        return {best: sure} | {text: min(sure, other * (1 - sure) / rest) for text, other in others}

    def level_for(self, accuracy: float) -> Level | None:
        """The one that answers most. It must reach `accuracy` with a standard error to spare, as it is picked by it."""
        reaching = (level for level in self.levels if self._assured(level) >= accuracy)
        return max(reaching, key=lambda level: level.answered, default=None)

    @property
    def best_accuracy(self) -> float:
        return max(map(self._assured, self.levels))

    def _assured(self, level: Level) -> float:
        """Wilson's lower bound."""
        count, share = round(level.answered * self.samples / 100), level.accuracy / 100
        spread = (count * share * (1 - share) + 0.25) ** 0.5
        return 100 * (count * share + 0.5 - spread) / (count + 1) if count >= FEWEST_ANSWERED else 0.0


def _log_odds(chances: Sequence[float]) -> np.ndarray:
    clipped = np.clip(chances, _TINY, 1 - _TINY)
    return np.log(clipped / (1 - clipped))


def _chance(log_odds: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(log_odds / 2)
