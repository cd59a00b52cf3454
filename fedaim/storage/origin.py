"""What a run takes over from the earlier run that `--from` names. It keeps a copy, and so needs that folder once."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from fedaim.storage.checkpoints import Arrays, Checkpoint, State


@dataclass
class _Origin:
    weights: Arrays

    def save(self, path: Path) -> None:
        values = {key: value for key, value in vars(self).items() if key != "weights"}
        checkpoint = Checkpoint(path, {"origin": State(self.weights, values)})
        checkpoint.save()
        checkpoint.drop_spare()

    @classmethod
    def load(cls, path: Path) -> Self | None:
        state = State()
        return cls(state.arrays, **state.values) if Checkpoint(path, {"origin": state}).restore() else None


@dataclass
class SharedOrigin(_Origin):
    """The server's. Its weights are named GROUP/NAME."""

    extractor: dict[str, int] = field(default_factory=dict)  # empty if unknown
    sites: list[str] = field(default_factory=list)  # those that trained it


@dataclass
class SiteOrigin(_Origin):
    """A site's own: its model after its last round."""

    decoder: str
    description: dict[str, Any] | None  # of that model; fedaim 0.1 stored none until a run had finished
    data: str  # the data set's content id
    backbone: str | None
    splits: dict[str, str] | None  # by image content; 0.1 stored none
    shared_parts: list[str]  # those that the server goes on from
    spending: list[list[float]]  # the noise and the number of updates sent, in each earlier run
