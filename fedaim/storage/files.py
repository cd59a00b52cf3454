"""Atomic writes."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from fedaim.errors import FedaimError

DRAFTS = ".*.fedaim-draft"


def write_atomically(path: Path, content: bytes | str, *, mode: int = 0o666, sync: bool = True) -> None:
    """Readers see the old file or the new one, whole, even on a full disk and, with `sync`, after a power cut."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.fedaim-draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise FedaimError(
            f"{path}: cannot be written ({error.strerror}). Free some space or choose another folder."
        ) from error
    finally:
        if draft.exists():
            draft.unlink()


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")
