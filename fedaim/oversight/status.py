"""How far a run has got, from its checkpoints, and what it is doing, from the file that it keeps while it runs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fedaim.oversight.runs import Run, open_run
from fedaim.storage.activity import Activity

State = Literal["running", "stopped", "finished"]


@dataclass
class SiteStatus:
    round: int  # the latest that it has trained
    loss: float | None
    val: float | None  # its latest validation score
    finished: bool
    connected: bool
    awaited: str | None  # why, if the run is waiting for it


@dataclass
class Status:
    kind: str
    state: State
    round: int  # rounds completed
    rounds: int
    doing: str | None = None
    seconds_left: float | None = None  # until the last round ends
    sites: dict[str, SiteStatus] = field(default_factory=dict)
    runs: dict[str, "Status"] = field(default_factory=dict)  # those of a comparison that have begun


def status(root: Path) -> Status:
    return _status(open_run(root))


def _status(run: Run) -> Status:
    is_running, rounds = run.folder.is_claimed(), run.agreement.rounds
    runs = {name: _status(arm) for name, arm in run.arms().items()}
    if run.kind == "comparison":
        is_done = (run.folder.root / "compare.json").exists() and all(s.state == "finished" for s in runs.values())
        done = min((arm.round for arm in runs.values()), default=0)
        return Status(run.kind, _state(is_running, is_done), done, rounds, runs=runs)
    activity = Activity.read(run.folder.activity) if is_running else Activity()
    sites = {name: _site(run, name, activity) for name in run.sites}
    state = _state(is_running, all(site.finished for site in sites.values()))
    # A site is a round ahead of its server while the others train.
    done = run.server.get("round") or min((site.round for site in sites.values()), default=0)
    doing = activity.doing if is_running else None
    return Status(run.kind, state, done, rounds, doing, activity.seconds_left(rounds - done), sites, runs)


def _state(is_running: bool, is_done: bool) -> State:
    return "running" if is_running else "finished" if is_done else "stopped"


def _site(run: Run, name: str, activity: Activity) -> SiteStatus:
    curve = run.curve(name)
    return SiteStatus(
        round=curve[-1].round if curve else 0,
        loss=curve[-1].loss if curve else None,
        val=next((record.val for record in reversed(curve) if record.val is not None), None),
        finished=run.has_finished(name),
        connected=name in activity.connected,
        awaited=activity.awaited.get(name),
    )
