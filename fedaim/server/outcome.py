"""How a round ends: with each group's updates, or with the reason why not."""

from dataclasses import dataclass

from fedaim.server.aggregation import Gathered


@dataclass
class Outcome:
    groups: dict[str, Gathered]
    numbers: dict[str, dict[str, float]]  # of each site that is in them


class RoundFailed(Exception):
    """Nothing has changed, and the round can be tried again. The text completes "Round N cannot go on: ..."."""
