"""Which sites train in a round. It follows from the seed, the round and who is present, so a resumed run agrees."""

import math
from collections import defaultdict
from collections.abc import Collection

import numpy as np

from fedaim.federation.parts import Parts
from fedaim.settings.schema import MIN_HIDDEN, Agreement


class Sampler:
    """Sites take turns in a shuffled order, which is drawn anew once all have trained.

    Sites that train the same parts are sampled among themselves, so that no masked sum is left with too few.
    """

    def __init__(self, agreement: Agreement, parts: Parts) -> None:
        self._seed = agreement.seed
        alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for member in agreement.clients:
            alike[member.task, *(part.group for part in parts if member.name in part.trainers)].append(member.name)
        self._teams: list[tuple[list[str], int]] = []  # each with how many of it train in a round
        for names in alike.values():
            least = MIN_HIDDEN if parts.sent_by(names[0], masked=True) else 1
            self._teams.append((names, min(len(names), max(least, round(agreement.strategy.fraction * len(names))))))

    @property
    def size(self) -> int:
        return sum(size for _, size in self._teams)

    @property
    def rounds_for_all(self) -> int:
        """After so many, every site has had a turn."""
        return max(math.ceil(len(names) / size) for names, size in self._teams)

    def chosen(self, number: int, present: Collection[str]) -> set[str]:
        """The next in line stands in for a site that is away."""
        chosen = set()
        for place, (names, size) in enumerate(self._teams):
            cycle, turn = divmod(number - 1, math.ceil(len(names) / size))
            order = np.roll(np.random.default_rng([self._seed, place, cycle]).permutation(len(names)), -turn * size)
            chosen.update([names[i] for i in order if names[i] in present][:size])
        return chosen
