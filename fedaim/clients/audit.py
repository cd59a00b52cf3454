"""A site's log of every message that it has sent, chained by hashes so that an edit shows.

The hash after a line is SHA-256 of the hash before it, in hex, followed by the line. Each line holds the hash before
it, and a seal file beside the log holds the last, so that a change to the log's end shows too.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedaim.errors import FedaimError
from fedaim.federation.protocol import TRAIN
from fedaim.storage.files import cannot_write
from fedaim.storage.formats import AUDIT_LINE, AUDIT_SEAL, NewerFormat

START = "0" * 64


class Payload(BaseModel):
    bytes: int


class Entry(BaseModel):
    """One line, as far as readers need it."""

    time: datetime
    type: str
    round: int | None
    previous: str | None  # None in lines from before logs were chained
    error: int | None = None
    tensors: dict[str, Payload] = {}
    masking: dict[str, Payload] = {}
    numbers: dict[str, int | float | None] = {}  # those older lines name them without their values


@dataclass
class Reading:
    entries: list[Entry] = field(default_factory=list)
    seal: str = START  # the hash after the last line
    seals: set[str] = field(default_factory=lambda: {START})  # every one since the last break in the chain
    changes: list[str] = field(default_factory=list)  # signs that someone has changed the log
    cut_short: list[int] = field(default_factory=list)  # lines that cannot be read, as a crash leaves one
    goes_on_from: str = START  # what the next line must hold, so that a changed end stays visible

    @property
    def bytes(self) -> int:
        return sum(part.bytes for e in self.entries for part in (*e.tensors.values(), *e.masking.values()))

    @property
    def rounds_sent(self) -> set[int]:
        """Those whose update left the site."""
        return {e.round for e in self.entries if e.type == TRAIN and e.error is None and e.round is not None}


class AuditLog:
    def __init__(self, path: Path) -> None:
        self.path, self._seal_path = path, path.with_suffix(".seal")
        self._last: str | None = None

    def append(self, entry: Mapping[str, Any]) -> None:
        """Written before the message leaves; if it cannot be written, the message stays."""
        if self._last is None:
            self._last = self.read().goes_on_from
            AUDIT_SEAL.write(self._seal_path, {"seal": self._last})
        now = datetime.now(UTC).isoformat("T", "seconds")
        line = json.dumps(AUDIT_LINE.stamp({"time": now, "previous": self._last, **entry})).encode()
        previous, self._last = self._last, None  # after a failure, the log is read again
        try:
            with self.path.open("a+b") as file:
                if file.tell():
                    file.seek(-1, os.SEEK_END)
                    if file.read(1) != b"\n":  # a crash cut the last line short
                        file.write(b"\n")
                file.write(line + b"\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise cannot_write(self.path, error) from None
        AUDIT_SEAL.write(self._seal_path, {"seal": (last := _hash_after(previous, line))})
        self._last = last

    def read(self) -> Reading:
        # The seal comes first: a running site may add lines meanwhile, and a log may be ahead of its seal.
        sealed, found = self._sealed(), Reading()
        is_end_there = sealed == START
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        for number, line in enumerate(lines, 1):
            if (entry := self._parse(line)) is None:
                found.cut_short.append(number)
            else:
                found.entries.append(entry)
                if entry.previous not in (None, found.seal):
                    found.changes.append(f"The chain breaks at line {number}: a line was changed, added or removed.")
                    found.seal, found.seals = str(entry.previous), set()
            found.seal = _hash_after(found.seal, line)
            found.seals.add(found.seal)
            is_end_there |= found.seal == sealed
        found.goes_on_from = found.seal
        if sealed is None and any(entry.previous for entry in found.entries):
            found.changes.append(f"{self._seal_path.name} is missing or damaged, so the log's end cannot be checked.")
            found.goes_on_from = START
        elif sealed is not None and not is_end_there:
            found.changes.append("The log does not end as it was sealed: its last lines were changed or removed.")
            found.goes_on_from = sealed
        return found

    def _sealed(self) -> str | None:
        try:
            return str(AUDIT_SEAL.read(self._seal_path)["seal"])
        except NewerFormat:
            raise
        except (FedaimError, KeyError):
            return None

    def _parse(self, line: bytes) -> Entry | None:
        try:
            return Entry.model_validate(AUDIT_LINE.upgrade(dict(json.loads(line)), self.path))
        except NewerFormat:
            raise
        except (FedaimError, ValueError, TypeError, RecursionError):
            return None


def describe(content: bytes, **facts: Any) -> dict[str, Any]:
    return {**facts, "bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def _hash_after(previous: str, line: bytes) -> str:
    return hashlib.sha256(previous.encode(errors="replace") + line).hexdigest()
