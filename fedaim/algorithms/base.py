"""The seam: what a site computes for one part in a round, and what the server makes of the sites' mean.

An algorithm never sees a message. Whatever `contribution` returns is clipped, noised, compressed, filtered, masked and
logged on its way, so `step` gets a mean and no single site's reply.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from fedaim.federation.parts import Part
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import Arrays


@dataclass(frozen=True)
class SiteRound:
    """One part's tensors at a site, once the round's local training is over."""

    number: int  # from 1
    received: Arrays  # from the server
    trained: Arrays  # as they are now


class Algorithm(ABC):
    """Each site and the server make one for each part. One that keeps a state of its own at a site cannot resume."""

    # False if the site's optimiser leaves the part alone, so that only `step` ever changes it.
    follows_training: ClassVar[bool] = True
    # Under privacy.epsilon: how far one group can move the contribution, as a Euclidean length.
    group_bound: ClassVar[float | None] = None

    def __init__(self, agreement: Agreement, part: Part) -> None:
        self.agreement, self.part = agreement, part

    def prepare(self, model: Any, train: Any) -> None:  # noqa: B027
        """At a site, before any round. They are a `LocalModel` and `Batches`, which the server must not import."""

    @abstractmethod
    def contribution(self, local: SiteRound) -> Arrays:
        """At a site: float32 arrays with the names and shapes of `local.received`.

        A masked sum cuts each number, times the site's share, to between -1 and 1.
        """

    @abstractmethod
    def step(self, weights: Arrays, mean: Arrays, memory: Arrays) -> Arrays:
        """At the server: the part's next weights. What it puts in `memory` is saved, and given again next round."""
