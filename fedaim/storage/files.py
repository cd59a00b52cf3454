"""Atomic writes."""

import errno
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fedaim.errors import FedaimError

DRAFTS = ".*.fedaim-draft"
_ADVICE = {
    (errno.ENOSPC, errno.EDQUOT): "Free some space or choose another folder.",
    (errno.EACCES, errno.EPERM): "Check who may write there and that no program has it open, or choose another folder.",
    (errno.EROFS,): "Choose a folder on a disk that can be written.",
    (errno.EISDIR,): "A folder has that name. Name a file.",
    (errno.ENOTDIR, errno.EEXIST): "A file stands where its path needs a folder. Choose another folder.",
    (errno.ENAMETOOLONG,): "Choose a shorter name.",
}


def cannot_write(path: Path, error: OSError) -> FedaimError:
    advice = next((text for codes, text in _ADVICE.items() if error.errno in codes), "Check the path and the disk.")
    return FedaimError(f"{path}: cannot be written ({error.strerror}). {advice}")


def write_atomically(path: Path, content: bytes | str, *, mode: int = 0o666, sync: bool = True) -> None:
    with drafted(path, sync) as draft, open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def drafted(path: Path, sync: bool = True) -> Iterator[Path]:
    """Readers see the old file or the new one, whole, even on a full disk and, with `sync`, after a power cut."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.fedaim-draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        if sync:
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        with suppress(OSError):  # usually, it has become the file
            draft.unlink()


def as_json(value: Any) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, as_json(value))
