"""A site's log of every message that it has sent."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedaim.errors import FedaimError
from fedaim.federation.protocol import TRAIN
from fedaim.storage.formats import AUDIT_LINE


def describe(content: bytes, **facts: Any) -> dict[str, Any]:
    return {**facts, "bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def append_to_audit_log(path: Path, entry: Mapping[str, Any]) -> None:
    """Written before the message leaves; if it cannot be written, the message stays."""
    line = json.dumps(AUDIT_LINE.stamp({"time": datetime.now(UTC).isoformat("T", "seconds"), **entry}))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # a crash cut the last line short
                    file.write(b"\n")
            file.write(line.encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise FedaimError(f"{path}: cannot be written ({error.strerror}). Free some space.") from None


def rounds_sent(path: Path) -> set[int]:
    """Those whose update left the site."""
    rounds = set()
    if path.exists():
        with path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, KeyError, TypeError):  # a crash may have cut it short
                    entry = json.loads(line)
                    if entry["type"] == TRAIN and "error" not in entry:
                        rounds.add(int(entry["round"]))
    return rounds
