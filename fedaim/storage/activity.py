"""What a running fedaim is doing now, kept in a small file for `fedaim status` to read."""

import json
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel, ValidationError

from fedaim.errors import FedaimError
from fedaim.storage.files import write_atomically
from fedaim.storage.formats import ACTIVITY

TIMED_ROUNDS = 8  # two cycles of validation, at the default


class Activity(BaseModel):
    doing: str = "preparing: reading data and extracting image features"
    connected: list[str] = []
    awaited: dict[str, str] = {}  # by site, the reason
    round_began: float | None = None  # None while no round can run
    round_seconds: list[float] = []  # of the latest rounds

    def seconds_left(self, rounds: int) -> float | None:
        if self.round_began is None or not self.round_seconds or not rounds:
            return None
        usual = fmean(self.round_seconds)
        return usual * (rounds - 1) + max(0.0, usual - (time.time() - self.round_began))

    @classmethod
    def read(cls, path: Path) -> "Activity":
        """The file goes when the run ends, which may be at this moment."""
        try:
            return cls.model_validate(ACTIVITY.read(path))
        except (FedaimError, ValidationError):
            return cls()


class ActivityFile:
    def __init__(self, path: Path) -> None:
        self._path, self.now = path, Activity()

    def update(self, **changes: Any) -> None:
        before, self.now = self.now, self.now.model_copy(update=changes)
        if self.now != before:
            with suppress(FedaimError):  # no run should stop for the sake of its status
                write_atomically(self._path, json.dumps(ACTIVITY.stamp(self.now.model_dump())), sync=False)

    def begin_round(self, doing: str) -> None:
        self.update(doing=doing, round_began=self.now.round_began or time.time())

    def end_round(self) -> None:
        """The next round's time runs from here, so that it includes the wait for it."""
        now, began = time.time(), self.now.round_began
        timed = [*self.now.round_seconds, now - began] if began else []
        self.update(round_began=now, round_seconds=timed[-TIMED_ROUNDS:])

    def pause(self, doing: str) -> None:
        self.update(doing=doing, round_began=None)
