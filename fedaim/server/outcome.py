"""How a round ends: with each group's mean update, or with the reason why not."""

from dataclasses import dataclass

from fedaim.storage.checkpoints import Arrays


@dataclass
class Outcome:
    means: dict[str, Arrays]  # by group
    numbers: dict[str, dict[str, float]]  # of each site that is in them


class RoundFailed(Exception):
    """Nothing has changed, and the round can be tried again. The text completes "Round N cannot go on: ..."."""
