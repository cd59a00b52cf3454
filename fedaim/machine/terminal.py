"""The two consoles, and a progress bar that shares standard error with the log."""

import time
from collections.abc import Iterator, Sequence
from logging import getLogger
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

stdout = Console(highlight=False)
stderr = Console(stderr=True, highlight=False)
log = getLogger("fedaim")
T = TypeVar("T")
_SECONDS_BETWEEN_LOG_LINES = 30


def in_batches(items: Sequence[T], size: int, doing: str) -> Iterator[Sequence[T]]:
    """Yield batches under a bar with the time left; off a terminal, log a line now and then."""
    columns = TextColumn(doing, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    started = logged = time.monotonic()
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        task = bar.add_task("", total=len(items))
        for start in range(0, len(items), size):
            yield items[start : start + size]
            done, now = min(start + size, len(items)), time.monotonic()
            bar.update(task, completed=done)
            if not stderr.is_terminal and now - logged > _SECONDS_BETWEEN_LOG_LINES:
                left = (now - started) / done * (len(items) - done)
                log.info("%s: %d of %d, about %.0f min left", doing, done, len(items), left / 60)
                logged = now
