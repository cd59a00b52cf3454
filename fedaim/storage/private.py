"""Keeps what fedaim writes from the machine's other users. On Windows, a folder's access list decides instead."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedaim.machine.terminal import log


def is_open_to_others(path: Path) -> bool:
    return os.name == "posix" and bool(path.stat().st_mode & 0o077)


@contextmanager
def kept_private(folder: Path) -> Iterator[None]:
    """Closes the folder to others. Where it is not ours to close, as /tmp is not, each new file is closed."""
    mode = stat.S_IMODE(folder.stat().st_mode)
    if is_open_to_others(folder) and not mode & stat.S_ISVTX:
        with suppress(OSError):
            folder.chmod(mode & ~0o077)
            log.info("%s is now private to its owner, as a run holds images and texts.", folder)
    if not is_open_to_others(folder):
        yield
        return
    before = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(before)
