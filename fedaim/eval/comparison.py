"""Whether joining paid off: mean scores over seeds, and a paired bootstrap over test images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from fedaim.eval.intervals import Interval, bootstrap
from fedaim.eval.results import ClientResult

RESAMPLES = 10_000


def gain_interval(federated: Sequence[ClientResult], alone: Sequence[ClientResult]) -> Interval:
    """95% for federated minus alone.

    Each image's score is first averaged over seeds, so the interval covers the choice of test images and
    not the choice of seeds.
    """
    ours, theirs = (np.mean([result.by_image for result in arm], axis=0) for arm in (federated, alone))
    return bootstrap(np.stack([ours[:, 0] - theirs[:, 0], ours[:, 1]], axis=1), RESAMPLES)


@dataclass(frozen=True)
class Comparison:
    name: str
    metric: str
    by_seed: dict[str, list[float]]  # by arm
    interval: Interval

    @classmethod
    def of(cls, arms: Mapping[str, Sequence[ClientResult]]) -> "Comparison":
        """`arms` holds one client's result for each seed, and has "alone" and "federated"."""
        first = arms["federated"][0]
        by_seed = {arm: [result.test[first.metric] for result in results] for arm, results in arms.items()}
        return cls(first.name, first.metric, by_seed, gain_interval(arms["federated"], arms["alone"]))

    @property
    def means(self) -> dict[str, float]:
        return {arm: fmean(scores) for arm, scores in self.by_seed.items()}

    @property
    def verdict(self) -> str:
        low, high = self.interval
        return "gained" if low > 0 else "lost" if high < 0 else "no detectable difference"

    @property
    def sentence(self) -> str:
        alone, federated = self.means["alone"], self.means["federated"]
        change = f"{self.verdict} {abs(federated - alone):.1f} points of {self.metric} by joining"
        if self.verdict not in ("gained", "lost"):
            change = f"saw no detectable difference in {self.metric} from joining"
        return (
            f"{self.name} {change}: {alone:.1f} alone, {federated:.1f} federated "
            f"(95% interval of the change: {self.interval[0]:+.1f} to {self.interval[1]:+.1f})."
        )

    def summary(self) -> dict[str, object]:
        return {
            "metric": self.metric,
            **self.means,
            "gain_ci95": list(self.interval),
            "verdict": self.verdict,
            "by_seed": self.by_seed,
        }
