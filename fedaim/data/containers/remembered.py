"""Remembers what was learnt by reading a file, for as long as the file stays as it was.

This is a cache: one that is damaged, of another format or cannot be written only costs time.
"""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedaim.errors import FedaimError
from fedaim.machine.caches import cache_folder
from fedaim.storage.files import write_atomically
from fedaim.storage.formats import CHECKED_FILES

_SECONDS_BETWEEN_SAVES = 60


def _hashed(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


class Remembered:
    """One file for a folder or an archive: a checksum, then JSON of hashed name > stamp and value."""

    def __init__(self, source: Path, topic: str) -> None:
        self._path = cache_folder() / f"checked-v{CHECKED_FILES.version}" / f"{_hashed(f'{topic}:{source}')}.json"
        self._entries, self._new = self._load(), dict[str, Any]()
        self._saved = time.monotonic()

    def _load(self) -> dict[str, Any]:
        try:
            checksum, _, content = self._path.read_bytes().partition(b"\n")
        except OSError:
            return {}
        return json.loads(content) if hashlib.sha256(content).hexdigest().encode() == checksum else {}

    def recall(self, name: str, stamp: tuple[int, ...]) -> Any:
        entry = self._entries.get(_hashed(name))
        return entry[1] if entry and tuple(entry[0]) == stamp else None

    def keep(self, name: str, stamp: tuple[int, ...], value: Any) -> None:
        self._new[_hashed(name)] = stamp, value
        if time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES:  # a start that is stopped keeps its work
            self.save()

    def save(self) -> None:
        if self._new:
            content = json.dumps({**self._load(), **self._new}, separators=(",", ":")).encode()
            with suppress(FedaimError, OSError):
                write_atomically(self._path, hashlib.sha256(content).hexdigest().encode() + b"\n" + content)
        self._new, self._saved = {}, time.monotonic()


def has_settled(stamp: tuple[int, ...]) -> bool:
    """Ask before reading. A file that changed within the current tick of its clock could change again unseen."""
    changed = max(stamp[-2:])
    tick = 2 * 10**9 if changed % 10**9 == 0 else 2 * 10**7  # some file systems count whole seconds
    return abs(time.time_ns() - changed) > tick
