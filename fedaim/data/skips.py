"""Reports what was left out, and stops a run that would leave out too much."""

from collections.abc import Sequence
from pathlib import Path

from fedaim.data.samples import Skipped, examples
from fedaim.errors import FedaimError
from fedaim.machine.terminal import log

# A run stops when more than this many items, and more than this share of all, are skipped.
TOLERATED_SKIPS, TOLERATED_SHARE = 10, 0.05


def log_skipped(name: str, skipped: Sequence[Skipped]) -> None:
    if skipped:
        log.warning("%s: skipped %d: %s", name, len(skipped), first_skips(skipped, TOLERATED_SKIPS))


def first_skips(skipped: Sequence[Skipped], count: int) -> str:
    return examples([f"{skip.item} {skip.reason}" for skip in skipped[: count + 1]], count, "; ")


def stop_if_many(folder: Path, skipped: list[Skipped], total: int, causes: Sequence[Skipped] = ()) -> None:
    if len(skipped) > min(max(TOLERATED_SKIPS, TOLERATED_SHARE * total), total / 2):
        needs_extra = any("pip install" in skip.reason for skip in skipped[:3])
        raise FedaimError(
            f"{folder}: {len(skipped):,} of {total:,} items cannot be used: "
            f"{first_skips([*causes[:1], *skipped], 3)}."
            + ("" if needs_extra else " Check that `images` is the right folder, then mend or remove them.")
        )
