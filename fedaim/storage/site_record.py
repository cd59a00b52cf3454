"""A site's one record, which only grows: the split of every file and group that it has had, and all that it has sent.

Each run starts from a copy of it, and keeps that copy for a site that sits the run out.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from fedaim.settings.base import SPLITS
from fedaim.storage.formats import SITE_RECORD
from fedaim.storage.lineage import FreshStart, Lineage, Noise, Past, now
from fedaim.storage.origin import SiteOrigin
from fedaim.storage.run_folder import RunFolder

# What the record cannot vouch for.
Gap = Literal["weights_file", "missing_run", "unlisted_run", "splits"]


class Sent(Noise):
    """What left the site in one run."""

    run: str
    updates: int
    messages: int | None = None  # release 0.2 carried neither on
    bytes: int | None = None


class Withdrawal(BaseModel):
    """Files that the site had had, and that `exclude` then named."""

    files: int
    trained: int  # those of them that the weights had learnt from
    runs: list[str]  # the runs before. Their folders may still hold the files' texts and thumbnails
    time: str = Field(default_factory=now)


class SiteRecord(BaseModel):
    files: dict[str, str] = {}  # digest > every split that it has been in, as in "train+test"
    groups: dict[str, list[str]] = {}  # the hash of a group's name > the digests of its files
    names: dict[str, list[str]] = {}  # the hash of a sample's name > its digest, and those of its files
    listed: list[str] = []  # the hash of each line of `exclude`
    withdrawn: list[str] = []  # the files that those name
    withdrawals: list[Withdrawal] = []
    forgotten: list[str] = []  # files that were trained on, but not since the last fresh start
    must_forget: bool = False  # the weights may hold a withdrawn file, until a run starts afresh
    fresh_starts: list[FreshStart] = []  # those that it has followed
    servers_fresh_starts: int = 0  # as the server last counted them
    runs: list[Sent] = []  # the earlier ones. That of the record's own folder is in its log
    overlaps: list[dict[str, Any]] = []  # held-out images that a deployed site found others to train on, in those runs
    gaps: list[Gap] = []
    model: dict[str, Any] | None = None  # the description of its model in this run
    is_coarse: bool = False  # release 0.2 stored no groups, and one digest for a list of files
    unrecorded: str | None = None  # the content id of data whose splits release 0.1 did not store

    @property
    def trained(self) -> set[str]:
        return {digest for digest, splits in self.files.items() if "train" in splits}

    @property
    def learnt(self) -> set[str]:
        """The files that today's weights may have learnt from."""
        return self.trained.difference(self.forgotten)

    @property
    def is_spending_known(self) -> bool:
        return set(self.gaps) <= {"splits"}

    def add_files(self, files: Mapping[str, str]) -> None:
        for digest, splits in files.items():
            had = f"{self.files.get(digest)} {splits}"
            self.files[digest] = "+".join(split for split in SPLITS if split in had)

    def add_groups(self, groups: Mapping[str, Iterable[str]]) -> None:
        for group, digests in groups.items():
            self.groups[group] = sorted({*self.groups.get(group, ()), *digests})

    def add_gaps(self, gaps: Iterable[Gap]) -> None:
        self.gaps = list(dict.fromkeys([*self.gaps, *gaps]))

    def gaps_against(self, past: Past) -> list[Gap]:
        """Where the shared weights have, or may have, learnt more from this site than the record shows."""
        found: dict[Gap, bool] = {
            "weights_file": past.from_file,
            "missing_run": past.updates > sum(run.updates for run in self.runs),
            "unlisted_run": past.runs_at_most > len(self.runs),
        }
        return [gap for gap, is_there in found.items() if is_there]

    def save(self, path: Path) -> None:
        SITE_RECORD.write(path, self.model_dump())

    @classmethod
    def of(cls, folder: RunFolder, site: str) -> "SiteRecord":
        """As far as the run in `folder` has added to it."""
        if not folder.record(site).exists():
            return cls.before(folder, site)
        record = SITE_RECORD.read_as(cls, folder.record(site))
        if record.is_coarse:  # the rest of it lay with the earlier model
            earlier = cls.before(folder, site)
            record.runs, record.unrecorded = earlier.runs, earlier.unrecorded
        return record

    @classmethod
    def before(cls, folder: RunFolder, site: str) -> "SiteRecord":
        """As the run in `folder` found it."""
        if site in carried_sites(folder):
            return SITE_RECORD.read_as(cls, earlier_record(folder, site))
        if site not in _summary(folder).get("sites", ()):
            return cls()
        origin = SiteOrigin.required(folder.origin(site))
        spending = origin.spending or []
        names = folder.ancestors[-len(spending) :]
        return cls(
            files=origin.splits or {},
            runs=[
                Sent(run=n, noise=noise, updates=int(sent)) for n, (noise, sent) in zip(names, spending, strict=True)
            ],
            is_coarse=True,
            unrecorded=origin.data if origin.splits is None else None,
        )


def forgotten_runs(folder: RunFolder, site: str) -> int:
    """So many of the run's first ancestors have left nothing in this site's weights."""
    starts = Lineage.before(folder).fresh_starts or SiteRecord.of(folder, site).fresh_starts
    return len(starts[-1].runs) if starts else 0


def earlier_record(folder: RunFolder, site: str) -> Path:
    return folder.origin(site).with_name(folder.record(site).name)


def carried_sites(folder: RunFolder) -> list[str]:
    """Those whose records the run took over, whether or not they take part in it."""
    return list(_summary(folder).get("records", ()))


def _summary(folder: RunFolder) -> dict[str, Any]:
    return (folder.description() or {}).get("origin") or {}
