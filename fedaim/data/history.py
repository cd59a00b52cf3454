"""What earlier work has fixed about a site's data, and the splits that follow from it."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedaim.data.images.files import without_suffix
from fedaim.data.images.names import fold_name
from fedaim.data.samples import Dataset
from fedaim.settings.base import SPLITS


def group_key(name: str) -> str:
    """So that a record does not list patients' numbers."""
    return hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:32]


def digests_by_name(dataset: Dataset) -> dict[str, list[str]]:
    """Each sample's digest and then its files', so that it can be withdrawn by name when its file is gone."""
    stems = {image: fold_name(without_suffix(image.rpartition("/")[2])) for image in dataset.digests}
    counts = Counter(stems.values())
    return {
        group_key(name): [digest, *dataset.files.get(image, ())]
        for image, digest in dataset.digests.items()
        for name in (fold_name(image), *[stems[image]] * (counts[stems[image]] == 1))
    }


@dataclass(frozen=True)
class History:
    content_id: str | None = None  # of the run that is being resumed
    splits: Mapping[str, str] = field(default_factory=dict)  # as `Dataset.splits_by_content()` gives them
    groups: Mapping[str, Collection[str]] = field(default_factory=dict)  # as in `Dataset.groups`
    names: Mapping[str, list[str]] = field(default_factory=dict)  # as `digests_by_name` gives them
    withdrawn: Collection[str] = ()  # the digests that `exclude` named in the last run
    copies: frozenset[str] = frozenset()  # digests to leave out, under whatever name
    samples: Path | None = None  # where the run that is being resumed has stored them

    def of_image(self, digest: str, files: Iterable[str]) -> list[str]:
        """The splits that it may be in. Empty for one that is new."""
        return self._of_all([digest] if digest in self.splits else files)

    def of_group(self, name: str) -> list[str]:
        return self._of_all(self.groups.get(group_key(name), ()))

    def files_of(self, name: str) -> list[str]:
        """Of the sample that had this name."""
        forms = [fold_name(name), *[fold_name(without_suffix(name))] * ("/" not in name)]
        known = (self.names[key] for key in map(group_key, forms) if key in self.names)
        return next((digests[1:] or digests for digests in known), [])

    def _of_all(self, digests: Iterable[str]) -> list[str]:
        """Where the files have no split in common, what has been trained on is not held out."""
        known = [self.splits[digest] for digest in digests if digest in self.splits]
        had: list[str] = [split for split in SPLITS if any(split in splits for splits in known)]
        return [split for split in had if all(split in splits for splits in known)] or had[:1]

    def with_task(self, first: Dataset) -> "History":
        """For the site's other task."""
        groups = {group: {*files, *self.groups.get(group, ())} for group, files in first.groups.items()}
        splits = {**self.splits, **first.splits_by_content()}
        return replace(self, splits=splits, groups={**self.groups, **groups})
