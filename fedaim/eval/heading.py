"""The line by which a page, and each printed sheet of it, says which run it is about."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path


def run_heading(root: Path) -> str:
    """The date is that of the first message, which a copy of the folder keeps, unlike its files' times."""
    runs = [root, *root.glob("runs/*/federated")]
    began = min((time.date() for run in runs for time in _first_times(run)), default=None)
    return f"Run “{root.resolve().name}”" + (f", begun on {began}" if began else "")


def _first_times(run: Path) -> Iterator[datetime]:
    for path in [*run.glob("audit/*.jsonl"), *run.glob("server/traffic.json")]:
        # A damaged log is for the audit to report. It only gives no date here.
        with suppress(OSError, ValueError, KeyError, TypeError), path.open("rb") as file:
            is_log = path.suffix == ".jsonl"
            yield datetime.fromisoformat(json.loads(file.readline())["time"] if is_log else json.load(file)["since"])
