"""Gives each of a site's usable samples its split, and says what the user should know about the result."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import PurePosixPath

from fedaim.data.annotations.columns import fold
from fedaim.data.history import History, group_key
from fedaim.data.images.checks import Checked
from fedaim.data.images.site import SiteImages
from fedaim.data.samples import Sample, Skipped, examples
from fedaim.data.skips import TOLERATED_SKIPS
from fedaim.data.split_names import split_in_folders
from fedaim.data.splits import HELD_OUT, Splits, Splitter, by_image, cut
from fedaim.errors import FedaimError
from fedaim.settings.base import SPLITS
from fedaim.settings.data import DataSettings

PATIENT_HEADERS = ("patient", "patientid", "subjectid")
_NO_GROUPS = 'If that column is not one that splits must keep together, set columns = { group = "" }.'


@dataclass
class Assignment:
    settings: DataSettings
    images: SiteImages
    notes: dict[str, None] = field(default_factory=dict)
    left_out: list[Skipped] = field(default_factory=list)
    groups: dict[str, set[str]] = field(default_factory=dict)  # as in `Dataset.groups`

    def split(self, given: Splits, pool: list[Sample], history: History, when: str) -> Splits:
        """`given` holds the splits that have files of their own, and `pool` the samples of `annotations`."""
        pool = pool if given else self._by_folders(pool)
        everything = [*pool, *(sample for samples in given.values() for sample in samples)]
        splitter = Splitter(everything)
        while True:
            whole, left_out = splitter.complete(given, pool)
            if history.splits:
                whole = self._as_before(whole, splitter, history, when)
            splits = {split: cut(whole[split], split, self.settings) for split in SPLITS}
            self.images.check(chain(*splits.values()))
            # In a small set, a split's only image may be a broken one. Then another takes its place.
            broken = {
                sample.image
                for split, samples in splits.items()
                if (split == "train" or split not in given) and not any(map(self.images.is_usable, samples))
                for sample in samples
            }
            broken |= self._blank_by_chance(splits, given, pool)
            if not broken or len(self.images.faults()) > TOLERATED_SKIPS:
                break
            pool = [sample for sample in pool if sample.image not in broken]
            given = {split: [s for s in samples if s.image not in broken] for split, samples in given.items()}
        self.left_out += left_out
        marked = {*given, *(sample.split for sample in everything)}
        if not marked >= {"val", "test"} and (alike := splitter.hashed_with_folders()):
            self.notes[
                f"{self.settings.images}: {len(alike):,} images share their file names ({examples(alike, 2)}), so "
                "their folders decide their splits too. To keep a patient's images together, add a `group` column."
            ] = None
        self._check_groups(splitter, everything, splits, left_out)
        self.groups = self._files_by_group(everything, splits, history)
        return splits

    def _blank_by_chance(self, splits: Splits, given: Splits, pool: list[Sample]) -> set[str]:
        """The images of a hashed split in which no sample has references. Only the files can make a test set blind."""
        hashed = (splits[split] for split in HELD_OUT if split not in given)
        blank = [s for samples in hashed if not any(s.references or s.split for s in samples) for s in samples]
        if not any(sample.references for sample in chain(pool, *given.values())):
            return set()
        self.left_out += [Skipped(image, "has no caption or answer") for image in by_image(blank)]
        return set(by_image(blank))

    def _by_folders(self, pool: list[Sample]) -> list[Sample]:
        """Where nothing else gives splits, folders of images such as train/ and test/ do."""
        if self.settings.columns.split == "" or any(sample.split for sample in pool):
            return pool
        folders = {sample.image.rpartition("/")[0] for sample in pool}
        splits = {folder: split_in_folders(PurePosixPath(folder)) for folder in folders}
        if not {"train"} < set(splits.values()) - {""}:
            return pool
        self.notes[
            f"{self.settings.images}: the folders of the images give their splits. "
            'To split by a hash of names instead, set columns = { split = "" }.'
        ] = None
        return [replace(sample, split=splits[sample.image.rpartition("/")[0]]) for sample in pool]

    def _as_before(self, splits: Splits, splitter: Splitter, history: History, when: str) -> Splits:
        self.images.check(chain(*splits.values()))
        good = {image: found for image, found in self.images.checked.items() if isinstance(found, Checked)}
        earlier = {image: history.of_image(found.digest, found.files) for image, found in good.items()}
        of_groups = {group: history.of_group(group) for group in set(splitter.groups.values())}
        splits, moved = splitter.as_before(splits, earlier, of_groups)
        if moved:
            self.notes[
                f"{self.settings.images}: {len(moved):,} images keep the split that they or their group had {when}, "
                f"though today's files would give another: {examples(moved)}"
            ] = None
        return splits

    def _files_by_group(self, samples: list[Sample], splits: Splits, history: History) -> dict[str, set[str]]:
        headers = self._patient_headers(samples) if not any(sample.group for sample in samples) else []

        def groups_of(sample: Sample) -> set[str]:
            return {sample.group, *(sample.columns.get(header, "") for header in headers)} - {""}

        if history.splits:  # a row that is left out now may have been trained on then
            held_out = {group for split in HELD_OUT for sample in splits[split] for group in groups_of(sample)}
            self.images.check(s for s in samples if s.image not in self.images.missing and groups_of(s) & held_out)
        files = defaultdict(set)
        for sample in samples:
            if isinstance(found := self.images.checked.get(sample.image), Checked):
                for group in groups_of(sample):
                    files[group].update(found.files or [found.digest])
        return {group_key(group): digests for group, digests in files.items()}

    def _patient_headers(self, samples: list[Sample]) -> list[str]:
        """Columns that look like groups, where the settings do not say which is."""
        headers = samples[0].columns if samples and self.settings.columns.group is None else ()
        return [header for header in headers if fold(header) in PATIENT_HEADERS]

    def _check_groups(self, splitter: Splitter, samples: list[Sample], splits: Splits, left_out: list[Skipped]) -> None:
        source = (self.settings.annotations or self.settings.train or (self.settings.images,))[0]
        if count := len(set(splitter.groups.values())):
            if not all(splits.values()) or 2 * len(left_out) > len(splitter.groups):
                raise FedaimError(
                    f"{source}: its {count:,} groups cannot be kept apart in three splits without leaving out "
                    f"most images. {_NO_GROUPS}"
                )
        else:
            for header in self._patient_headers(samples):
                values = [{sample.columns.get(header) or None for sample in splits[split]} for split in SPLITS]
                if shared := (values[0] & (values[1] | values[2])) - {None}:
                    self.notes[
                        f"{source}: {len(shared):,} values of '{header}' are both in training and held out. "
                        f'To keep each in one split, set columns = {{ group = "{header}" }}.'
                    ] = None
