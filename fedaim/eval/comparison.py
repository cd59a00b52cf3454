"""Whether joining paid off: mean scores over seeds, and a paired bootstrap over test images."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean

import numpy as np

from fedaim.eval.assessment import assessment_of
from fedaim.eval.intervals import Interval, bootstrap, by_group, too_few
from fedaim.eval.pages import listed
from fedaim.eval.results import Assessment, ClientResult
from fedaim.settings.catalog import FINDING_METRICS

RESAMPLES = 10_000
FINDINGS = FINDING_METRICS[0]
KEPT_ALONE = "it kept the model that it trained alone, so its federated model was never tested"


def gain_interval(federated: Sequence[ClientResult], alone: Sequence[ClientResult]) -> Interval:
    """95% for federated minus alone.

    Each image's score is first averaged over seeds, so the interval covers the choice of test images and
    not the choice of seeds.
    """
    ours, theirs = (np.mean([result.by_image for result in arm], axis=0) for arm in (federated, alone))
    gains = np.stack([(ours[:, 0] - theirs[:, 0]).round(9), ours[:, 1]], axis=1)  # a rounding error is no gain
    return bootstrap(by_group(gains, federated[0].groups), RESAMPLES)


def _why_no_verdict(federated: Sequence[ClientResult]) -> str | None:
    """Only release 0.2 let a site keep its own model, or fine-tuned one arm and not the other."""
    if kept := sum(result.kept_alone for result in federated):
        return KEPT_ALONE if len(federated) == 1 else f"with {kept} of {len(federated)} seeds {KEPT_ALONE}"
    if reason := too_few(len(federated[0].by_image), federated[0].groups):
        return reason
    if any(result.fine_tuned for result in federated):
        return "only its federated model was fine-tuned at home, which favours it. Compare again in a new folder"
    return None


@dataclass(frozen=True)
class Contribution:
    """How far a site's validation score would fall without one partner. Below zero, the partner does harm."""

    change: float
    ci95: Interval | None  # None with too few validation images

    @classmethod
    def of(cls, with_partner: np.ndarray, without: np.ndarray, groups: Sequence[int]) -> "Contribution":
        """Both hold each validation image's summed score, and its number of samples."""
        gains = np.stack([(with_partner[:, 0] - without[:, 0]).round(9), without[:, 1]], axis=1)
        interval = None if too_few(len(gains), groups) else bootstrap(by_group(gains, groups), RESAMPLES)
        return cls(float(gains[:, 0].sum() / gains[:, 1].sum()), interval)

    @property
    def verdict(self) -> str:
        low, high = self.ci95 or (0, 0)
        return "gained" if low > 0 else "lost" if high < 0 else "no"


@dataclass(frozen=True)
class Comparison:
    name: str
    metric: str
    by_seed: dict[str, list[float]]  # by arm
    interval: Interval | None
    # The rest is by arm, and of the first seed.
    assessments: dict[str, Assessment] = field(default_factory=dict)
    on_test_sets: dict[str, dict[str, float]] = field(default_factory=dict)  # this client's model, on each client's
    no_verdict_because: str | None = None  # wherever there is no interval
    kept_alone: bool = False  # then the "federated" scores are, with some seed, those of the model trained alone
    contributions: dict[str, Contribution] = field(default_factory=dict)  # by partner, if they were asked for
    findings: dict[str, float] = field(default_factory=dict)  # the mean F1 of reports, by arm

    @classmethod
    def of(cls, arms: Mapping[str, Sequence[ClientResult]]) -> "Comparison":
        """`arms` holds one client's result for each seed, and has "alone" and "federated"."""
        federated = arms["federated"]
        name, metric, reason = federated[0].name, federated[0].metric, _why_no_verdict(federated)
        return cls(
            name,
            metric,
            by_seed={arm: [result.test[metric] for result in results] for arm, results in arms.items()},
            interval=None if reason else gain_interval(federated, arms["alone"]),
            assessments={arm: assessment_of(results[0]) for arm, results in arms.items()},
            no_verdict_because=reason,
            kept_alone=any(result.kept_alone for result in federated),
            findings={
                arm: fmean(result.test[FINDINGS] for result in results)
                for arm, results in arms.items()
                if all(FINDINGS in result.test for results in arms.values() for result in results)
            },
        )

    @classmethod
    def shared_by(cls, result: ClientResult, numbers: Mapping[str, float]) -> "Comparison | None":
        """From the numbers that a site sent, if its score alone is among them."""
        if not numbers.keys() >= {"alone", result.metric}:
            return None
        by_seed = {"alone": [numbers["alone"]], "federated": [numbers[result.metric]]}
        known = cls(result.name, result.metric, by_seed, None, {"federated": result.assessment})
        if result.kept_alone:
            return replace(known, no_verdict_because=KEPT_ALONE, kept_alone=True)
        if not numbers.keys() >= {"gain_low", "gain_high"}:
            reason = "it gave none, as when its test split has too few images or groups. Its own report says why"
            return replace(known, no_verdict_because=reason)
        return replace(known, interval=(numbers["gain_low"], numbers["gain_high"]))

    def to_share(self) -> dict[str, float]:
        low, high = self.interval or (None, None)
        numbers = {"alone": self.means["alone"], "gain_low": low, "gain_high": high, "floor": self.floor}
        return {name: value for name, value in numbers.items() if value is not None}

    @property
    def floor(self) -> float | None:
        return self.assessments.get("federated", Assessment()).floor

    @property
    def means(self) -> dict[str, float]:
        return {arm: fmean(scores) for arm, scores in self.by_seed.items()}

    @property
    def verdict(self) -> str:
        if self.interval is None:
            return "no verdict"
        low, high = self.interval
        return "gained" if low > 0 else "lost" if high < 0 else "no detectable difference"

    @property
    def sentence(self) -> str:
        alone, federated = self.means["alone"], self.means["federated"]
        scores = f"{alone:.1f} alone, {federated:.1f} federated"
        if self.interval is None:
            measured = "" if self.kept_alone else f" Its {self.metric} was {scores}."
            return f"There is no verdict for {self.name}: {self.no_verdict_because}.{measured}"
        change = f"{self.verdict} {abs(federated - alone):.1f} points of {self.metric} by joining"
        if self.verdict not in ("gained", "lost"):
            change = f"saw no detectable difference in {self.metric} from joining"
        low, high = self.interval
        spread = (
            f"95% interval of the change: {low:+.1f} to {high:+.1f}" if low < high else "the same change throughout"
        )
        return f"{self.name} {change}: {scores} ({spread}).{_of_findings([self])}"

    def summary(self) -> dict[str, object]:
        return {
            "metric": self.metric,
            **self.means,
            "gain_ci95": list(self.interval) if self.interval else None,
            "verdict": self.verdict,
            "no_verdict_because": self.no_verdict_because,
            "kept_alone": self.kept_alone,
            "by_seed": self.by_seed,
            "findings_F1": self.findings,
            "floor": self.floor,
            "assessments": {arm: assessment.model_dump() for arm, assessment in self.assessments.items()},
            "on_test_sets": self.on_test_sets,
            "contributions": {partner: asdict(one) for partner, one in self.contributions.items()},
        }


def by_metric(comparisons: Sequence[Comparison]) -> dict[str, list[Comparison]]:
    return {c.metric: [other for other in comparisons if other.metric == c.metric] for c in comparisons}


def measured(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Those whose federated model was tested. Only they count in an average."""
    return [comparison for comparison in comparisons if not comparison.kept_alone]


def arms_of(comparisons: Sequence[Comparison]) -> list[str]:
    """Those that all of them have. The no-image floor counts as one, and comes first."""
    arms = [arm for arm in ("downloaded", "alone", "federated", "pooled") if all(arm in c.by_seed for c in comparisons)]
    return arms if any(comparison.floor is None for comparison in comparisons) else ["floor", *arms]


def mean_over_sites(comparisons: Sequence[Comparison]) -> dict[str, float]:
    """By arm, for clients with one metric."""
    scores = [{"floor": comparison.floor or 0, **comparison.means} for comparison in comparisons]
    return {arm: fmean(own[arm] for own in scores) for arm in arms_of(comparisons)}


def headline(comparisons: Sequence[Comparison]) -> str:
    """Whether joining paid, in one sentence."""
    effects = {"gained": "paid off for", "lost": "harmed", "no detectable difference": "made no clear difference to"}
    effects["no verdict"] = "cannot be judged for"
    clauses = [f"{effect} {who}" for verdict, effect in effects.items() if (who := _with(verdict, comparisons))]
    changes = []
    for metric, group in by_metric(measured(comparisons)).items():
        means, average = mean_over_sites(group), "average " * (len(group) > 1)
        changes.append(f"{average}{metric} was {means['alone']:.1f} alone and {means['federated']:.1f} federated")
    left_out = ", leaving out each site that kept its own model" * any(c.kept_alone for c in comparisons)
    findings = _of_findings(comparisons)
    return f"Joining {listed(clauses)}" + (f": {'; '.join(changes)}{left_out}." if changes else ".") + findings


def _of_findings(comparisons: Sequence[Comparison]) -> str:
    """A verdict on reports is about their wording, so this stands beside it."""
    if not (known := [comparison.findings for comparison in comparisons if comparison.findings]):
        return ""
    alone, federated = (fmean(scores[arm] for scores in known) for arm in ("alone", "federated"))
    return f" That judges the wording. The F1 of the findings was {alone:.1f} alone and {federated:.1f} federated."


def _with(verdict: str, comparisons: Sequence[Comparison]) -> str | None:
    """The sites that have this verdict, in a few words."""
    names, total = [comparison.name for comparison in comparisons if comparison.verdict == verdict], len(comparisons)
    if len(names) < 2:
        return names[0] if names else None
    if len(names) < total:
        return f"{len(names)} of {total} sites"
    if verdict not in ("gained", "lost"):
        return f"any of the {total} sites"
    return "both sites" if total == 2 else f"all {total} sites"
