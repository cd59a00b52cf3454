"""Many sites in a few lines: how their scores spread, and their warnings with the like ones merged."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

from fedaim.eval.comparison import Comparison, by_metric, measured
from fedaim.eval.results import ClientResult
from fedaim.settings.schema import MANY_SITES


@dataclass(frozen=True)
class Spread:
    """Each site counts once, whatever its size."""

    sites: int
    mean: float
    worst_tenth: float  # the mean of the lowest tenth of the sites, rounded up to a whole site
    std: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, scores: Iterable[float]) -> "Spread":
        rising = sorted(scores)
        worst = rising[: math.ceil(len(rising) / 10)]
        return cls(len(rising), fmean(rising), fmean(worst), pstdev(rising), rising[0], rising[-1])


def spread_of_scores(results: Sequence[ClientResult]) -> dict[str, Spread]:
    """By main metric, over the sites that gave one."""
    scores = defaultdict(list)
    for result in (result for result in results if result.metric in result.test):
        scores[result.metric].append(result.test[result.metric])
    return {metric: Spread.of(values) for metric, values in scores.items()}


def spread_of_arms(comparisons: Sequence[Comparison]) -> dict[str, dict[str, Spread]]:
    """By metric and arm. "gain" is federated less alone, site by site."""
    spreads = {}
    for metric, group in by_metric(measured(comparisons)).items():
        means = [{**one.means, "gain": one.means["federated"] - one.means["alone"]} for one in group]
        arms = [arm for arm in means[0] if all(arm in own for own in means)]
        spreads[metric] = {arm: Spread.of(own[arm] for own in means) for arm in arms}
    return spreads


def merged(notes: Iterable[tuple[str, str]]) -> list[str]:
    """Of (site, note) pairs. Where many sites' notes differ only in names and figures, the first stands for all."""
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for site, note in notes:
        pattern = re.sub(r"\d[\d.,]*( \w+)?", "#", note.replace(site, "SITE"))  # with the noun, which may be plural
        alike[pattern].setdefault(note, site)
    lines: list[str] = []
    for group in alike.values():
        if (others := len(set(group.values())) - 1) < MANY_SITES:
            lines += group
        else:
            lines.append(f"{next(iter(group))} The like holds for {others:,} more sites.")
    return list(dict.fromkeys(lines))
