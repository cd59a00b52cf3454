"""Reports what was left out, and stops a run that would leave out too much."""

from collections.abc import Sequence
from pathlib import Path

from fedaim.data.samples import Skipped, examples
from fedaim.errors import FedaimError
from fedaim.machine.terminal import log

# A run stops when more than this many items, and more than this share of all, are skipped.
TOLERATED_SKIPS, TOLERATED_SHARE = 10, 0.05
NO_IMAGE = "names no image"
EMPTY_CELL, NO_TEXT, NO_REFERENCES = "has an empty cell", "has no text", "has no caption or answer"


def log_skipped(name: str, skipped: Sequence[Skipped]) -> None:
    if skipped:
        log.warning("%s: skipped %d: %s", name, len(skipped), first_skips(skipped, TOLERATED_SKIPS))


def first_skips(skipped: Sequence[Skipped], count: int) -> str:
    return examples([f"{skip.item} {skip.reason}" for skip in skipped[: count + 1]], count, "; ")


def stop_if_many(folder: Path, skipped: list[Skipped], total: int, causes: Sequence[Skipped] = ()) -> None:
    """Many a study has no report, so rows without text count only once they are most of all."""
    faults = [skip for skip in skipped if skip.reason not in (EMPTY_CELL, NO_TEXT, NO_REFERENCES)]
    if len(faults) <= max(TOLERATED_SKIPS, TOLERATED_SHARE * total) and len(skipped) <= total / 2:
        return
    if 2 * len(faults) < len(skipped) > total / 2:
        shown, fix = skipped, " Check that the text is read from the right column (`columns`), or remove those rows."
    elif any("pip install" in skip.reason or "`bands`" in skip.reason for skip in faults[:3]):
        shown, fix = faults, ""
    elif faults[0].reason == NO_IMAGE:
        shown, fix = faults, " Name the column of images in `columns`, or remove those rows."
    else:
        is_lost = "not in the images folder" in faults[0].reason
        shown, fix = (
            faults,
            f" {'Check that `images` is the right folder, then mend' if is_lost else 'Mend'} or remove them.",
        )
    raise FedaimError(
        f"{folder}: {len(skipped):,} of {total:,} items cannot be used: {first_skips([*causes[:1], *shown], 3)}.{fix}"
    )
