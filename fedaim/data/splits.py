"""Decides which samples are for training, validation and test."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from fedaim.data.columns import USUAL_HEADERS, fold
from fedaim.data.image_folder import IMAGE_SUFFIXES, fold_name
from fedaim.data.samples import Sample
from fedaim.data.text_files import read_bytes, read_text
from fedaim.settings.base import Split
from fedaim.settings.data import DataSettings

HELD_OUT: tuple[Split, ...] = ("test", "val")


def read_name_list(path: Path, encoding: str) -> list[str] | None:
    """The image names in a file of one name a line, or None if it is an annotation file."""
    if path.is_dir() or read_bytes(path, 4) in (b"PAR1", b"PK\x03\x04"):
        return None
    text = read_text(path, encoding)
    if re.match(r"\s*[\[{]", text):
        return None
    names: list[str] = []
    for line in filter(None, (line.strip(' \t",;') for line in text.splitlines())):
        if line.lower().endswith(IMAGE_SUFFIXES) or re.fullmatch(r"[\w./\\-]+", line):
            if names or fold(line) not in USUAL_HEADERS["image"] + USUAL_HEADERS["image_id"]:
                names.append(line)
        elif names or re.search(r"[\t,;|]", line):
            return None
    return names or None


def by_image(samples: Iterable[Sample]) -> dict[str, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.image].append(sample)
    return dict(groups)


def name_hash(image: str) -> float:
    """In [0, 1), from the file's stem alone, so that sites with other folders or suffixes agree."""
    digest = hashlib.sha256(fold_name(PurePosixPath(image).stem).encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48


def hashed_split(image: str) -> Split:
    position = name_hash(image)
    return "test" if position < 0.1 else "val" if position < 0.2 else "train"


def complete_splits(given: dict[Split, list[Sample]], pool: list[Sample]) -> dict[Split, list[Sample]]:
    """Fill the splits that are not `given`: from the samples' own field, else by hash."""
    splits = dict(given)
    claimed = {sample.image for samples in given.values() for sample in samples}
    spare = [sample for sample in pool if sample.image not in claimed]
    if "train" not in splits:
        splits["train"] = [sample for sample in spare if sample.split in ("", "train")]
    for split in HELD_OUT:
        if split in splits:
            continue
        unmarked = [sample for sample in spare if not sample.split]
        splits[split] = (
            [sample for sample in spare + splits["train"] if sample.split == split]
            or [sample for sample in unmarked if hashed_split(sample.image) == split]
            or _carve(splits["train"], split)
        )
        taken = {sample.image for sample in splits[split]}
        splits["train"] = [sample for sample in splits["train"] if sample.image not in taken]
        spare = [sample for sample in spare if sample.image not in taken]
    return splits


def _carve(train: list[Sample], split: Split) -> list[Sample]:
    """A handful of images may all hash to training; then the nearest one is held out."""
    groups = by_image(train)
    images = [image for image in groups if hashed_split(image) == split] or sorted(groups, key=name_hash)[:1]
    return [sample for image in images for sample in groups[image]]


def cut(samples: list[Sample], split: Split, settings: DataSettings) -> list[Sample]:
    """Apply `limit` and, to the training images, `train_limit` and then `shard`."""
    groups = list(by_image(samples).values())[: settings.limit]
    if split == "train":
        part, parts = map(int, (settings.shard or "1/1").split("/"))
        groups = groups[: settings.train_limit][part - 1 :: parts]
    return [sample for group in groups for sample in group]
