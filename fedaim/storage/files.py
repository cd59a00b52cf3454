"""Atomic writes, and the version stamp that every stored format carries."""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from fedaim.errors import FedaimError

DRAFTS = ".*.fedaim-draft"


def cache_folder() -> Path:
    return Path(os.environ.get("FEDAIM_CACHE") or user_cache_path("fedaim"))


def write_atomically(path: Path, content: bytes | str, *, mode: int = 0o666) -> None:
    """Readers see the old file or the new one, whole, even after a crash or on a full disk."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.fedaim-draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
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


def check_version(stored: Mapping[str, Any], version: int, path: Path) -> None:
    if stored.get("format") != version:
        raise FedaimError(
            f"{path}: has format {stored.get('format')}, and this fedaim reads format {version}. "
            "If a newer fedaim wrote it, upgrade."
        )


def read_versioned_json(path: Path, version: int) -> dict[str, Any]:
    """Read a JSON object that fedaim wrote itself."""
    try:
        stored = dict(json.loads(path.read_bytes()))
    except OSError as error:
        raise FedaimError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise FedaimError(f"{path}: is damaged ({error}). Restore it from a copy.") from error
    check_version(stored, version, path)
    return stored
