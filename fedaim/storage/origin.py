"""What a run takes over from the earlier run that `--from` names. It keeps a copy, and so needs that folder once."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from fedaim.errors import FedaimError
from fedaim.storage.checkpoints import Arrays, Checkpoint, State
from fedaim.storage.lineage import Lineage
from fedaim.storage.run_folder import RunFolder


@dataclass
class _Origin:
    weights: Arrays

    def save(self, path: Path) -> None:
        values = {key: value for key, value in vars(self).items() if key not in ("weights", "lineage")}
        checkpoint = Checkpoint(path, {"origin": State(self.weights, values)})
        checkpoint.drop_spare()  # a kill may have left one, with weights that are now to be forgotten
        checkpoint.save()
        checkpoint.drop_spare()

    @classmethod
    def load(cls, path: Path) -> Self | None:
        state = State()
        return cls(state.arrays, **state.values) if Checkpoint(path, {"origin": state}).restore() else None

    @classmethod
    def required(cls, path: Path) -> Self:
        if (origin := cls.load(path)) is None:
            raise FedaimError(f"{path}: is missing, and with it what was spent in earlier runs. Restore it.")
        return origin


@dataclass
class SharedOrigin(_Origin):
    """The server's. Its weights are named GROUP/NAME."""

    extractor: dict[str, int] = field(default_factory=dict)  # empty if unknown
    sites: list[str] = field(default_factory=list)  # those that trained it, in any earlier run
    lineage: Lineage = field(default_factory=Lineage)  # in a file of its own

    def forget(self, path: Path) -> None:
        """The lineage is written first, and decides. Calling this again finishes what a kill has left half done."""
        if not self.lineage.is_afresh:
            self.lineage.start_afresh()
            self.lineage.save(RunFolder(path.parents[1]))
        if self.weights:
            self.weights = {}
            self.save(path)

    @classmethod
    def load(cls, path: Path) -> Self | None:
        if origin := super().load(path):
            origin.lineage = Lineage.before(RunFolder(path.parents[1]))
        return origin


@dataclass
class SiteOrigin(_Origin):
    """A site's own: its model after its last round."""

    decoder: str
    description: dict[str, Any] | None  # of that model; fedaim 0.1 stored none until a run had finished
    data: str  # the data set's content id
    backbone: str | None
    shared_parts: list[str]  # those that the server goes on from
    # Only release 0.2 stored these two here. They are part of the site's record.
    splits: dict[str, str] | None = None
    spending: list[list[float]] | None = None

    def forget(self) -> None:
        """The description lists the site's words, so it goes too."""
        self.weights, self.description = {}, None
