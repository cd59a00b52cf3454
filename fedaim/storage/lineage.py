"""The runs that the shared weights have been through, and who took part in each."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, Field

from fedaim.storage.checkpoints import saved_values
from fedaim.storage.formats import LINEAGE
from fedaim.storage.run_folder import RunFolder

FROM_FILE = "the shared weights in "  # and the file's name: an ancestor that is no run


def now() -> str:
    return datetime.now(UTC).isoformat("T", "seconds")


class FreshStart(BaseModel):
    """A run that went on from others without their weights."""

    runs: list[str]  # those others. Their folders, and all models made from them, still hold what was forgotten
    sites: list[str] = []  # those that `--forget` named, which only the server knows
    time: str = Field(default_factory=now)


class Noise(BaseModel):
    """What a run added to each update, as a multiple of the bound that it protects."""

    noise: float | None = None  # for the whole site. None: not known
    in_sum: float = 0  # for each group: the least that a sum over sites has
    in_message: float = 0  # and one site's share of that

    @property
    def is_on(self) -> bool:
        return bool(self.noise or self.in_sum)


class EarlierRun(Noise):
    name: str
    updates: dict[str, int] | None = None  # by member, those that the server used. None: its members are not known
    rounds: int = 0  # the most that a member can have sent an update in


@dataclass(frozen=True)
class Past:
    """What a server can tell one site about the earlier runs."""

    updates: int = 0  # of that site, which it used
    runs_at_most: int = 0  # that the site may have been in, if the members of some are not known
    from_file: bool = False
    fresh_starts: int = 0  # so far, this run's included
    is_afresh: bool = False  # this run has none of their weights


class Lineage(BaseModel):
    runs: list[EarlierRun] = []
    fresh_starts: list[FreshStart] = []

    @property
    def is_afresh(self) -> bool:
        return any(len(start.runs) == len(self.runs) for start in self.fresh_starts)

    def start_afresh(self, sites: Sequence[str] = ()) -> None:
        self.fresh_starts.append(FreshStart(runs=[run.name for run in self.runs], sites=list(sites)))

    def past_of(self, site: str) -> Past:
        runs = [run for run in self.runs if not run.name.startswith(FROM_FILE)]
        used = [run.updates.get(site, 0) for run in runs if run.updates is not None]
        unlisted = len(runs) - len(used)
        at_most = unlisted + sum(map(bool, used)) if unlisted else 0
        return Past(sum(used), at_most, len(runs) < len(self.runs), len(self.fresh_starts), self.is_afresh)

    def most_spent_by(self, site: str) -> Sequence[tuple[Noise, int]] | None:
        """The noise and the rounds of each run that it was a member of. None if that is not known."""
        runs = [run for run in self.runs if run.updates is None or site in run.updates]
        known = [(run, run.rounds) for run in runs if run.noise is not None]
        return known if len(known) == len(runs) else None

    def save(self, folder: RunFolder) -> None:
        LINEAGE.write(_path(folder), self.model_dump())

    def save_once(self, folder: RunFolder) -> None:
        if not _path(folder).exists():
            self.save(folder)

    @classmethod
    def before(cls, folder: RunFolder) -> "Lineage":
        """Release 0.2 stored the runs' names, and the members of the last one only."""
        if _path(folder).exists():
            return LINEAGE.read_as(cls, _path(folder))
        runs = [EarlierRun(name=name) for name in folder.ancestors]
        if runs and (sites := saved_values(folder.server / "origin.safetensors").get("origin", {}).get("sites")):
            runs[-1].updates = dict.fromkeys(sites, 1)
        return cls(runs=runs)


def _path(folder: RunFolder) -> Path:
    return folder.server / "lineage.json"
