"""Expands the patterns that people write for shards: "train-*.parquet" and "shard-{000..012}.tar"."""

import re
from collections.abc import Sequence
from pathlib import Path

from fedaim.errors import FedaimError

_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


def expanded(paths: Sequence[Path]) -> list[Path]:
    """A file that has such a name itself is taken as it is."""
    return [found for path in paths for found in _files(path)]


def _files(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    if numbers := _RANGE.search(path.name):
        files = []
        for number in range(int(numbers[1]), int(numbers[2]) + 1):
            files.append(path.with_name(_RANGE.sub(str(number).zfill(len(numbers[1])), path.name, count=1)))
            if not files[-1].exists():
                raise FedaimError(f"{files[-1]}: is missing from {path.name}. Correct the range.")
        return files or [path]
    if "*" in path.name:
        matches = path.parent.glob(re.sub(r"\*+", "*", path.name))
        return sorted(match for match in matches if not match.name.startswith(".")) or [path]
    return [path]
