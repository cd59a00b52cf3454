"""Whether joining paid off: mean scores over seeds, and a paired bootstrap over test images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from fedaim.eval.intervals import Interval, bootstrap, by_group
from fedaim.eval.pages import listed
from fedaim.eval.results import Assessment, ClientResult

RESAMPLES = 10_000


def gain_interval(federated: Sequence[ClientResult], alone: Sequence[ClientResult]) -> Interval:
    """95% for federated minus alone.

    Each image's score is first averaged over seeds, so the interval covers the choice of test images and
    not the choice of seeds.
    """
    ours, theirs = (np.mean([result.by_image for result in arm], axis=0) for arm in (federated, alone))
    gains = np.stack([ours[:, 0] - theirs[:, 0], ours[:, 1]], axis=1)
    return bootstrap(by_group(gains, federated[0].groups), RESAMPLES)


@dataclass(frozen=True)
class Comparison:
    name: str
    metric: str
    by_seed: dict[str, list[float]]  # by arm
    interval: Interval
    # The rest is by arm, and of the first seed.
    assessments: dict[str, Assessment] = field(default_factory=dict)
    on_test_sets: dict[str, dict[str, float]] = field(default_factory=dict)  # this client's model, on each client's

    @classmethod
    def of(cls, arms: Mapping[str, Sequence[ClientResult]]) -> "Comparison":
        """`arms` holds one client's result for each seed, and has "alone" and "federated"."""
        first = arms["federated"][0]
        by_seed = {arm: [result.test[first.metric] for result in results] for arm, results in arms.items()}
        assessments = {arm: results[0].assessment for arm, results in arms.items()}
        return cls(first.name, first.metric, by_seed, gain_interval(arms["federated"], arms["alone"]), assessments)

    @classmethod
    def shared_by(cls, result: ClientResult, numbers: Mapping[str, float]) -> "Comparison | None":
        """From the numbers that a site sent, if its verdict is among them."""
        if not numbers.keys() >= {"alone", "gain_low", "gain_high", result.metric}:
            return None
        by_seed = {"alone": [numbers["alone"]], "federated": [numbers[result.metric]]}
        interval = numbers["gain_low"], numbers["gain_high"]
        return cls(result.name, result.metric, by_seed, interval, {"federated": result.assessment})

    def to_share(self) -> dict[str, float]:
        numbers = {"alone": self.means["alone"], "gain_low": self.interval[0], "gain_high": self.interval[1]}
        return numbers if self.floor is None else numbers | {"floor": self.floor}

    @property
    def floor(self) -> float | None:
        return self.assessments.get("federated", Assessment()).floor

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
            "floor": self.floor,
            "assessments": {arm: assessment.model_dump() for arm, assessment in self.assessments.items()},
            "on_test_sets": self.on_test_sets,
        }


def by_metric(comparisons: Sequence[Comparison]) -> dict[str, list[Comparison]]:
    return {c.metric: [other for other in comparisons if other.metric == c.metric] for c in comparisons}


def mean_over_sites(comparisons: Sequence[Comparison]) -> dict[str, float]:
    """By arm, for clients with one metric. The no-image floor comes first, if all of them have one."""
    floors = [comparison.floor for comparison in comparisons if comparison.floor is not None]
    arms = [arm for arm in ("downloaded", "alone", "federated", "pooled") if all(arm in c.by_seed for c in comparisons)]
    means = {arm: fmean(comparison.means[arm] for comparison in comparisons) for arm in arms}
    return {"floor": fmean(floors), **means} if len(floors) == len(comparisons) else means


def headline(comparisons: Sequence[Comparison]) -> str:
    """One sentence on whether joining paid."""
    effects = {"gained": "paid off for", "lost": "harmed", "no detectable difference": "made no clear difference to"}
    clauses, total = [], len(comparisons)
    for verdict, effect in effects.items():
        names = [comparison.name for comparison in comparisons if comparison.verdict == verdict]
        if len(names) == total > 1:
            everyone = "both sites" if total == 2 else f"all {total} sites"
            clauses.append(f"{effect} {everyone if verdict in ('gained', 'lost') else f'any of the {total} sites'}")
        elif names:
            clauses.append(f"{effect} {names[0] if len(names) == 1 else f'{len(names)} of {total} sites'}")
    changes = []
    for metric, group in by_metric(comparisons).items():
        means, average = mean_over_sites(group), "average " * (len(group) > 1)
        changes.append(f"{average}{metric} was {means['alone']:.1f} alone and {means['federated']:.1f} federated")
    return f"Joining {listed(clauses)}: {'; '.join(changes)}."
