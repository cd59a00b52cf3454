"""Decides which samples are for training, validation and test."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import PurePosixPath

from fedaim.data.images.files import without_suffix
from fedaim.data.images.names import fold_name
from fedaim.data.images.several import JOIN, apart_from_span
from fedaim.data.samples import Sample, Skipped
from fedaim.errors import FedaimError
from fedaim.settings.base import SPLITS, Split
from fedaim.settings.data import DataSettings

Splits = dict[Split, list[Sample]]
HELD_OUT: tuple[Split, ...] = ("test", "val")


def by_image(samples: Iterable[Sample]) -> dict[str, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.image].append(sample)
    return dict(groups)


def _position(text: str) -> float:
    """In [0, 1)."""
    return int.from_bytes(hashlib.sha256(fold_name(text).encode(errors="replace")).digest()[:6]) / 2**48


def telling_names(images: Sequence[str]) -> dict[str, str]:
    """What each image is hashed by: its stem, so that sites with other folders or suffixes agree.

    A stem that many images share, as in case1/scan.png and case2/scan.png, tells nothing, and gets its folders.
    A few that share one may be versions of one picture, and stay together.
    """
    names = {image: PurePosixPath(apart_from_span(image)[0]).stem for image in images}
    depth, most = 1, max(2, len(images) // 100)
    while True:
        counts = Counter(map(fold_name, names.values()))
        longer = {
            image: "/".join(without_suffix(image).split("/")[-depth:])
            for image, name in names.items()
            if counts[fold_name(name)] > most and image.count("/") >= depth - 1
        }
        if not longer:
            break
        names, depth = names | longer, depth + 1
    return names


def _with_shared_frames(groups: dict[str, str], images: Sequence[str]) -> dict[str, str]:
    """Samples that have a file in common form one group, with any groups that they are in."""
    files = {image: apart_from_span(image)[0].split(JOIN) for image in images}
    named = Counter(part for parts in files.values() for part in set(parts))
    inside = {part: folder for part in named if (folder := part.rpartition("/")[0]) in named}  # a slice of a series
    if max(named.values(), default=0) < 2 and not inside:
        return groups
    # Nodes are (1, a file) and (0, a group), so that the least of a set is a group's name if it has one.
    parents: dict[tuple[int, str], tuple[int, str]] = {}

    def root(node: tuple[int, str]) -> tuple[int, str]:
        while parents.setdefault(node, node) != node:
            parents[node] = node = parents[parents[node]]
        return node

    nodes = {image: [(1, inside.get(part, part)) for part in parts] for image, parts in files.items()}
    for image, own in nodes.items():
        roots = {root(node) for node in [*own, *([(0, groups[image])] if image in groups else [])]}
        parents |= dict.fromkeys(roots, min(roots))
    homes = {image: root(own[0]) for image, own in nodes.items()}
    sizes = Counter(homes.values())
    return {image: home[1] for image, home in homes.items() if sizes[home] > 1 or image in groups}


class Splitter:
    """Works in units, each of which goes to one split: a group such as a patient, or else an image."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.groups: dict[str, str] = {}
        for sample in samples:
            if sample.group and self.groups.setdefault(sample.image, sample.group) != sample.group:
                raise FedaimError(
                    f"{sample.image}: is in the groups '{self.groups[sample.image]}' and '{sample.group}'. Correct "
                    'one or, if the column is not one that splits must keep together, set columns = { group = "" }.'
                )
        images = list(dict.fromkeys(sample.image for sample in samples))
        self.groups = _with_shared_frames(self.groups, images)
        self._names = telling_names(images)
        self._position_of = cache(_position)  # an image may have many questions

    def hashed_with_folders(self) -> list[str]:
        return [image for image, name in self._names.items() if "/" in name and image not in self.groups]

    def unit(self, sample: Sample) -> str:
        return f"\0{self.groups[sample.image]}" if sample.image in self.groups else sample.image

    def _position(self, sample: Sample) -> float:
        return self._position_of(self.groups.get(sample.image) or self._names[sample.image])

    def _hashed(self, sample: Sample) -> Split:
        position = self._position(sample)
        return "test" if position < 0.1 else "val" if position < 0.2 else "train"

    def complete(self, given: Splits, pool: list[Sample]) -> tuple[Splits, list[Skipped]]:
        """Fill the splits that are not `given`: from the samples' own field, else by hash. Also what fits nowhere."""
        splits = dict(given)
        claimed = {self.unit(sample) for samples in given.values() for sample in samples}
        spare = [sample for sample in pool if self.unit(sample) not in claimed]
        if "train" not in splits:
            splits["train"] = [sample for sample in spare if sample.split in ("", "train")]
        for split in HELD_OUT:
            if split in splits:
                continue
            splits[split] = (
                [sample for sample in spare + splits["train"] if sample.split == split]
                or [sample for sample in spare if not sample.split and self._hashed(sample) == split]
                or self._carve(splits["train"], split)
            )
            taken = set(map(self.unit, splits[split]))
            splits["train"] = [sample for sample in splits["train"] if self.unit(sample) not in taken]
            spare = [sample for sample in spare if self.unit(sample) not in taken]
        before = [sample for split in SPLITS for sample in given.get(split, ())]
        before += [s for s in pool if (s.split or "train") not in given]
        splits = self.apart(splits)
        return splits, self._left_out(before, splits)

    def _carve(self, train: list[Sample], split: Split) -> list[Sample]:
        """A handful of images may all hash to training; then the nearest one is held out."""
        units = defaultdict(list)
        for sample in train:
            units[self.unit(sample)].append(sample)
        chosen = [samples for samples in units.values() if self._hashed(samples[0]) == split]
        chosen = chosen or sorted(units.values(), key=lambda samples: self._position(samples[0]))[:1]
        return [sample for samples in chosen for sample in samples]

    def apart(self, splits: Splits) -> Splits:
        """Where the files put a group in two splits, it stays in the one that is held out more strictly."""
        if not self.groups:
            return splits
        homes = {self.unit(s): split for split in SPLITS for s in splits[split] if s.image in self.groups}
        return {split: [s for s in splits[split] if homes.get(self.unit(s), split) == split] for split in SPLITS}

    def _left_out(self, before: list[Sample], splits: Splits) -> list[Skipped]:
        placed = {id(sample) for samples in splits.values() for sample in samples}
        homes = {self.unit(sample): split for split in SPLITS for sample in splits[split]}
        found = {}
        for sample in before:
            if id(sample) not in placed and (home := homes.get(self.unit(sample))):
                if group := self.groups.get(sample.image):
                    found[sample.image] = f"is left out, since its group '{group}' is in {home}"
                else:
                    found[sample.image] = f"is in {home}, so its other rows are left out"
        return [Skipped(image, reason) for image, reason in found.items()]

    def as_before(
        self, splits: Splits, earlier: Mapping[str, list[str]], of_groups: Mapping[str, list[str]]
    ) -> tuple[Splits, list[str]]:
        """Put images back into the splits that they or their groups had before. Also those moved."""
        homes: dict[str, Split] = {}
        placed = [sample for samples in splits.values() for sample in samples]
        for split in SPLITS:  # the last, and most strictly held out, wins
            homes |= {self.unit(sample): split for sample in placed if split in earlier.get(sample.image, ())}
        for split in SPLITS:
            homes |= {self.unit(sample): split for sample in placed if split in of_groups.get(sample.group, ())}
        result: Splits = {split: [] for split in SPLITS}
        moved: Splits = {split: [] for split in SPLITS}
        for split in SPLITS:
            for sample in splits[split]:
                home = homes.get(self.unit(sample), split)
                if split in (had := earlier.get(sample.image, ())):
                    home = split
                elif had:
                    home = [name for name in SPLITS if name in had][-1]
                (result if home == split else moved)[home].append(sample)
        names = list(dict.fromkeys(sample.image for samples in moved.values() for sample in samples))
        return {split: result[split] + moved[split] for split in SPLITS}, names


def with_unique_ids(samples: list[Sample]) -> list[Sample]:
    """Samples that came together from several files may share an id, and a file of predictions needs each once."""
    taken, result = set(), []
    for sample in samples:
        while sample.id in taken:
            sample = replace(sample, id=f"{sample.id}+")
        taken.add(sample.id)
        result.append(sample)
    return result


def cut(samples: list[Sample], split: Split, settings: DataSettings) -> list[Sample]:
    """Apply `limit` and, to the training images, `train_limit` and then `shard`."""
    groups = list(by_image(samples).values())[: settings.limit]
    if split == "train":
        part, parts = map(int, (settings.shard or "1/1").split("/"))
        groups = groups[: settings.train_limit][part - 1 :: parts]
    return [sample for group in groups for sample in group]
