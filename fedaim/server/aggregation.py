"""Pure functions from many sites' updates of one group of weights to a single update."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from fedaim.settings.member import Member
from fedaim.settings.schema import StrategySettings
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


def _trimmed(stacked: np.ndarray, share: float) -> np.ndarray:
    cut = int(share * len(stacked))
    return np.partition(stacked, (cut, len(stacked) - cut - 1), axis=0)[cut : len(stacked) - cut].mean(axis=0)


def aggregate(
    updates: Sequence[Arrays], parts: Sequence[float], names: Sequence[str], strategy: StrategySettings
) -> Arrays:
    """The robust strategies give every site one vote, because a site could lie about its size."""
    if strategy.name == "median":
        return {name: np.median([update[name] for update in updates], axis=0) for name in names}
    if strategy.name == "trimmed-mean":
        return {name: _trimmed(np.stack([u[name] for u in updates]), strategy.trim) for name in names}
    return weighted_mean(updates, parts, names)
