"""Where things are in a run folder, and the guard that keeps one run from overwriting another."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedaim.errors import FedaimError
from fedaim.settings.retired import take_retired
from fedaim.storage.files import DRAFTS, cannot_write
from fedaim.storage.formats import RUN, Stored
from fedaim.storage.private import kept_private

_OURS = ("report.html", "summary.html", "metrics.json", "compare.json", "clients", "server", "state", "audit", "runs")


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def summary(self) -> Path:
        return self.root / "summary.html"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.json"

    @property
    def server(self) -> Path:
        return self.root / "server"

    @property
    def server_checkpoint(self) -> Path:
        return self.server / "checkpoint.safetensors"

    @property
    def traffic(self) -> Path:
        return self.server / "traffic.json"

    @property
    def activity(self) -> Path:
        return self.root / ".activity.json"

    @property
    def overlaps(self) -> Path:
        return self.root / "overlaps.json"

    def model(self, client: str) -> Path:
        return self.root / "clients" / client

    def audit_log(self, client: str) -> Path:
        return self.root / "audit" / f"{client}.jsonl"

    def checkpoint(self, client: str) -> Path:
        return self.root / "state" / f"{client}.safetensors"

    def stage_checkpoint(self, client: str, stage: str) -> Path:
        return self.root / "state" / f"{client}+{stage}.safetensors"

    def record(self, client: str) -> Path:
        return self.root / "state" / f"{client}+record.json"

    def samples(self, client: str) -> Path:
        return self.root / "state" / f"{client}+samples.json"

    def origin(self, client: str) -> Path:
        return self.root / "origin" / f"{client}.safetensors"

    @property
    def ancestors(self) -> list[str]:
        """The runs that this one goes on from, the earliest first."""
        return list(((self.description() or {}).get("origin") or {}).get("ancestors", ()))

    @property
    def retired(self) -> list[str]:
        """The settings with which an earlier release began this run, and whose parts are gone."""
        found = take_retired((self.description() or {}).get("settings", {}))
        if found:  # release 0.1 had no setting for this, and always did so
            found.setdefault("privacy.send_lone_parts", True)
        return [key for key, value in found.items() if value not in (False, 0) and key != "model.whole_texts"]

    def result(self, client: str) -> Path:
        return self.root / "state" / f"{client}.json"

    def elsewhere(self, client: str) -> Path:
        return self.root / "state" / f"{client}+elsewhere.json"

    def forget_result(self, client: str) -> None:
        """So that the client finishes again, last stage included."""
        for path in [self.result(client), *self.root.glob(f"state/{client}+*.safetensors*")]:
            path.unlink(missing_ok=True)

    def forget_unused(self) -> None:
        """Let a site's folder in which nothing was trained be claimed anew."""
        is_sites = (self.description() or {}).get("kind") == "site"
        if is_sites and not any(self.root.glob("state/*.safetensors*")):
            with self.claim({}):
                for path in self.root.glob("state/*+*.json"):
                    path.unlink()
                RUN.write(self.root / "run.json", {"kind": "site", "is_unused": True})

    def description(self) -> Stored | None:
        """What run.json says, if the folder holds a run."""
        path = self.root / "run.json"
        stored = RUN.read(path) if path.exists() else None
        return None if stored and stored.get("is_unused") else stored

    def check(self, identity: Mapping[str, Any]) -> None:
        """Refuse a folder that holds something else. `identity` may be a part of the whole."""
        if stored := self.description():
            take_retired(stored.get("settings", {}))
            if change := _first_change({key: stored.get(key) for key in identity}, dict(identity)):
                fix = "Choose another --out, or undo the change."
                if change.startswith("data") and stored.get("kind") in ("run", "site"):
                    fix = f"Choose another --out, with --from {self.root} to go on from it, or undo the change."
                if change.startswith("data") and self.retired:
                    fix += " If no file has changed, this release reads them otherwise than the one that began the run."
                raise FedaimError(f"{self.root}: holds a different run ({change}). {fix}")
        elif (self.root / "run.json").exists():
            return  # see `forget_unused`
        elif taken := [name for name in _OURS if (self.root / name).exists()]:
            raise FedaimError(
                f"{self.root}: has a {taken[0]} that is not from a run, or has lost its run.json. "
                "Choose another --out, or restore that file."
            )

    @contextmanager
    def claim(
        self, identity: Mapping[str, Any], defaults: Sequence[str] = (), origin: Stored | None = None
    ) -> Iterator[None]:
        """Hold the folder for the run that `identity` describes. `defaults` names the settings that were left out."""
        self.check(identity)
        try:
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            lock = FileLock(self.root / ".lock").acquire(timeout=0.3)  # `is_claimed` holds it for an instant
        except Timeout:
            raise FedaimError(f"{self.root}: another fedaim is using it. Wait, or choose another --out.") from None
        except OSError as error:
            raise cannot_write(self.root, error) from None
        with lock, kept_private(self.root):
            self.check(identity)
            if self.description() is None:
                RUN.write(self.root / "run.json", {**identity, "defaults": list(defaults), "origin": origin})
            for place in (".", "state", "server", "audit", "origin", "clients/*"):
                for draft in self.root.glob(f"{place}/{DRAFTS}"):
                    draft.unlink()  # left by a run that was killed while writing
            self.activity.unlink(missing_ok=True)
            try:
                yield
            finally:
                self.activity.unlink(missing_ok=True)

    def is_claimed(self) -> bool:
        """Whether a fedaim is running in the folder now. A killed one leaves the lock's file, so try the lock."""
        if not (self.root / ".lock").exists():
            return False
        if sys.platform == "win32":
            try:
                with FileLock(self.root / ".lock", timeout=0):
                    return False
            except Timeout:
                return True
        import fcntl  # FileLock would need the right to write

        try:
            with (self.root / ".lock").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False


def _first_change(before: Any, now: Any, place: str = "") -> str | None:
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        before, now = dict(enumerate(before, 1)), dict(enumerate(now, 1))
    if isinstance(before, dict) and isinstance(now, dict):
        changes = (_first_change(before.get(key), now.get(key), f"{place}.{key}") for key in {**before, **now})
        return next(filter(None, changes), None)
    if before == now:
        return None
    place = place.removeprefix(".settings").lstrip(".") or "its kind"
    before, now = ("unset" if value is None else value for value in (before, now))
    is_short = len(f"{before}{now}") < 60
    return f"{place} was {before} and is now {now}" if is_short else f"{place} has changed"
