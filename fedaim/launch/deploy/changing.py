"""Changes a folder of kits: one command at a time, and wholly or not at all.

What a change will replace is saved first. If it fails, or the next command finds that it was killed, that is put back.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fedaim.errors import FedaimError
from fedaim.launch.deploy.kits import PRIVATE_KEY, UNDO
from fedaim.machine.terminal import log
from fedaim.storage.files import DRAFTS, cannot_write, write_atomically
from fedaim.storage.formats import KIT_UNDO

Files = dict[Path, bytes | None]  # None: there is no such file
PATIENCE = 60  # seconds


@contextmanager
def changing(root: Path) -> Iterator[Files]:
    """Read the kits inside the block, and put their new files into what it gives. They are written when it ends."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(root / ".kits.lock").acquire(timeout=PATIENCE)
    except Timeout:
        raise FedaimError(f"{root}: another fedaim is changing it. Try again when that has ended.") from None
    except OSError as error:
        raise cannot_write(root, error) from None
    with lock:
        if (root / UNDO).exists():
            _undo(root)
            log.warning("%s: an earlier change was cut short, and has been undone.", root)
        files: Files = {}
        yield files
        before = {path: old for path, new in files.items() if (old := _content(path)) != new}
        if before:
            _save_for_undoing(root, before)
            try:
                _write(files)
            except BaseException:
                with suppress(FedaimError, OSError):  # then the next command undoes it
                    _undo(root)
                raise
            (root / UNDO).unlink()


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _write(files: Mapping[Path, bytes | None]) -> None:
    for path, content in files.items():
        for draft in path.parent.glob(DRAFTS):  # a killed write leaves one, and it may hold a key
            draft.unlink()
        if content == _content(path):
            continue
        if content is None:
            path.unlink()
        else:
            write_atomically(path, content, mode=0o600 if path.name == PRIVATE_KEY else 0o666)


def _save_for_undoing(root: Path, before: Files) -> None:
    saved = {
        p.relative_to(root).as_posix(): None if old is None else b64encode(old).decode() for p, old in before.items()
    }
    write_atomically(root / UNDO, json.dumps(KIT_UNDO.stamp({"files": saved})), mode=0o600)


def _undo(root: Path) -> None:
    saved = KIT_UNDO.read(root / UNDO)["files"]
    _write({root / name: None if old is None else b64decode(old) for name, old in saved.items()})
    (root / UNDO).unlink()
