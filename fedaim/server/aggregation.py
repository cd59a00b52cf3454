"""Pure functions from many sites' updates of one group of weights to a single update."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedaim.settings.member import Member
from fedaim.storage.checkpoints import Arrays


def shares(members: Sequence[Member], images: Mapping[str, float], weighting: str) -> list[float]:
    """Each site's part of the mean. By "task", a large task cannot drown a small one."""
    sizes = [float(images[member.name]) for member in members]
    if weighting == "task":
        totals: Counter[str] = Counter()
        for member, size in zip(members, sizes, strict=True):
            totals[member.task] += int(size)
        sizes = [size / totals[member.task] for member, size in zip(members, sizes, strict=True)]
    return [size / sum(sizes) for size in sizes]


def weighted_mean(updates: Sequence[Arrays], parts: Sequence[float], names: Sequence[str]) -> Arrays:
    mean = {name: np.zeros_like(updates[0][name]) for name in names}
    for update, part in zip(updates, parts, strict=True):
        for name in names:
            mean[name] += np.float32(part) * update[name]
    return mean


@dataclass(frozen=True)
class Gathered:
    """What a round has brought for one group of weights: each site's update or, from a masked sum, only their mean."""

    updates: list[Arrays]
    shares: list[float]
    images: int  # of all these sites
    sites: list[str] = field(default_factory=list)  # whose each update is; empty for a mean
    losses: Mapping[str, float] = field(default_factory=dict)  # by site


# From the round's number, the weights, the updates and a memory that is saved with the round, to a single update.
Combine = Callable[[int, Arrays, Gathered, Arrays], Arrays]


def plain_mean(number: int, weights: Arrays, gathered: Gathered, memory: Arrays) -> Arrays:
    return weighted_mean(gathered.updates, gathered.shares, list(weights)) if gathered.sites else gathered.updates[0]
