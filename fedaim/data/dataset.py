"""Loads one site's data and checks every image before any long work starts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path

from fedaim.data.boxes import read_boxes
from fedaim.data.checks import Checked, check_images, warnings_on
from fedaim.data.columns import TASK_FIELDS, fold
from fedaim.data.decoding import NEWLY_READABLE
from fedaim.data.image_files import NOT_UTF8, printable
from fedaim.data.image_folder import ImageFolder
from fedaim.data.readers import Reader, agreed_columns
from fedaim.data.samples import Dataset, Sample, Skipped, examples
from fedaim.data.splits import Splits, Splitter, by_image, cut, read_name_list, with_unique_ids
from fedaim.data.stored import OnDisk
from fedaim.errors import FedaimError
from fedaim.machine.terminal import log
from fedaim.settings.base import SPLITS, Split
from fedaim.settings.data import DataSettings

# A run stops when more than this many items, and more than this share of all, are skipped.
TOLERATED_SKIPS, TOLERATED_SHARE = 10, 0.05
_PATIENT_HEADERS = ("patient", "patientid", "subjectid")
_NO_GROUPS = 'If that column is not one that splits must keep together, set columns = { group = "" }.'


@dataclass(frozen=True)
class History:
    """What earlier work has fixed about a site's data."""

    content_id: str | None = None  # of the run that is being resumed
    splits: Mapping[str, str] = field(default_factory=dict)  # an earlier run's `Dataset.splits_by_content()`


def load_dataset(settings: DataSettings, history: History | None = None) -> Dataset:
    history = history or History()
    try:
        dataset = _Loader(settings).load(history.splits)
    except FedaimError:
        if (as_begun := _as_first_release(settings, history)) is None:
            raise
        dataset = as_begun
    if history.content_id and dataset.content_id() != history.content_id:
        dataset = _as_first_release(settings, history) or dataset
    return _noted(dataset)


def _as_first_release(settings: DataSettings, history: History) -> Dataset | None:
    """The data as the first release read it, if that is what the run began with."""
    with suppress(FedaimError):
        dataset = _Loader(settings, as_first_release=True).load({}) if history.content_id else None
        if dataset and dataset.content_id() == history.content_id:
            dataset.notes.append(
                f"{settings.images}: this run keeps the samples and splits that it began with. A new run would "
                "read the files differently: `fedaim data check` shows how."
            )
            return dataset
    return None


def load_test_set(settings: DataSettings) -> Dataset:
    """All of `settings.test`, or its test rows if it marks some as such."""
    loader = _Loader(settings)
    samples = loader.read(settings.test)
    loader.found, loader.missing = loader.folder.locate_all([(settings.test[0], [sample.image for sample in samples])])
    samples = loader.located(samples)
    dataset = loader.verify({"test": [sample for sample in samples if sample.split == "test"] or samples})
    return _noted(dataset)


def _noted(dataset: Dataset) -> Dataset:
    for note in dataset.notes:
        log.warning("%s", note)
    return dataset


def log_skipped(name: str, skipped: Sequence[Skipped]) -> None:
    if skipped:
        log.warning("%s: skipped %d: %s", name, len(skipped), _examples(skipped, TOLERATED_SKIPS))


def _examples(skipped: Sequence[Skipped], count: int) -> str:
    return examples([f"{skip.item} {skip.reason}" for skip in skipped[: count + 1]], count, "; ")


class _Loader:
    def __init__(self, settings: DataSettings, as_first_release: bool = False) -> None:
        self.settings, self.as_first_release = settings, as_first_release
        self.sources = settings.annotations or (() if settings.train else (settings.images,))
        self.folder = ImageFolder(settings.images, settings.follow_links, as_first_release)
        options = settings.task, settings.columns, settings.encoding, as_first_release
        self.reader = Reader(*options, narrow=self.folder.narrowed, packed=self.folder.packed)
        self.found: dict[str, str] = {}  # an image as written > its name in the folder
        self.missing: dict[str, str] = {}  # > why it has none
        self.checked: dict[str, Checked | str] = {}
        self.notes = self.reader.findings.notes
        self.rows_read = 0

    def load(self, earlier_splits: Mapping[str, str]) -> Dataset:
        settings = self.settings
        pool = self.read(self.sources, splits_by_name=not self.as_first_release) if self.sources else []
        files = {split: paths for split in SPLITS if (paths := getattr(settings, split))}
        lists = {split: names for split, paths in files.items() if pool and (names := self._name_lists(paths))}
        tables = {split: self.read(paths) for split, paths in files.items() if split not in lists}
        boxes = {file: read_boxes(file, settings.encoding) for file in settings.boxes}
        self._check_columns()
        self.found, self.missing = self.folder.locate_all(
            [(source, [sample.image for sample in pool]) for source in self.sources[:1]]
            + [(files[split][0], [sample.image for sample in samples]) for split, samples in tables.items()]
            + [(files[split][0], names) for split, names in lists.items()]
            + [(file, list(found)) for file, found in boxes.items()]
        )
        pool = self.located(pool)
        given = {split: self._own_rows(split, self.located(samples)) for split, samples in tables.items()}
        given |= {split: self._listed(names, files[split][0], pool) for split, names in lists.items()}
        dataset = self.verify(self._split(given, pool, earlier_splits))
        self._check_complete(dataset)
        for file, found in boxes.items():
            objects = {self.found.get(image, image): listed for image, listed in found.items()}
            train = dataset.splits["train"]
            if not any(sample.image in objects for sample in train):
                dataset.notes.append(f"{file}: has no box in any training image.")
            dataset.splits["train"] = [replace(s, objects=(*s.objects, *objects.get(s.image, ()))) for s in train]
        return dataset

    def read(self, files: Sequence[Path], splits_by_name: bool = False) -> list[Sample]:
        samples = self.reader.read(files, splits_by_name)
        self.rows_read += sum(max(1, len(sample.references)) for sample in samples)
        if self.reader.task == "vqa" and (mute := next((s for s in samples if not s.question), None)):
            raise FedaimError(
                f"{files[0]}: has no question for id {mute.id}. Name its column in `columns`, "
                'or list both VQA files: ["questions.json", "annotations.json"].'
            )
        return samples

    def _name_lists(self, files: Sequence[Path]) -> list[str] | None:
        lists = [read_name_list(file, self.reader.encoding) for file in files]
        return None if None in lists else [name for names in lists for name in names or ()]

    def _check_columns(self) -> None:
        for name, header in self.settings.columns:
            is_missed = header and name in TASK_FIELDS[self.settings.task] and name not in self.reader.findings.columns
            if is_missed and not self.as_first_release:
                source = (self.sources or self.settings.train)[0]
                raise FedaimError(f"{source}: has no column '{header}' to read the {name} from. Correct `columns`.")

    def located(self, samples: list[Sample]) -> list[Sample]:
        samples = [
            s if (name := self.found.get(s.image, s.image)) == s.image else replace(s, image=name) for s in samples
        ]
        if self.reader.task == "vqa":
            return samples
        alike = defaultdict(list)  # "a.jpg" and "A.JPG" have turned out to be one image
        for sample in samples:
            alike[sample.image, "" if self.as_first_release else sample.split].append(sample)
        return [group[0] if len(group) == 1 else _joined(group) for group in alike.values()]

    def _own_rows(self, split: Split, samples: list[Sample]) -> list[Sample]:
        """A file that is given for one split may mark some rows for others."""
        marks = {sample.split for sample in samples}
        if self.as_first_release or marks <= {"", split}:
            return samples
        if split == "train" and not marks & {"", "train"}:
            raise FedaimError(
                f"{self.settings.train[0]}: its split column marks every row as {' or '.join(sorted(marks))}. "
                'To train on them all the same, set columns = { split = "" }.'
            )
        if split == "train":  # `Splitter` takes the marked rows for the splits that are not given
            others = {name for name in SPLITS[1:] if getattr(self.settings, name)}
        else:
            others = marks - {"", split} if split in marks else set()
        file = getattr(self.settings, split)[0]
        for other in sorted(others & marks):
            if file not in getattr(self.settings, other):
                self.reader.set_aside += [
                    Skipped(image, f"is marked {other} in {file.name}, which is given for {split}")
                    for image in by_image(sample for sample in samples if sample.split == other)
                ]
        return [sample for sample in samples if sample.split not in others]

    def _listed(self, names: list[str], file: Path, pool: list[Sample]) -> list[Sample]:
        groups, images = by_image(pool), dict.fromkeys(self.found.get(name, name) for name in names)
        self.reader.skipped += [
            Skipped(image, f"is in {file.name} but has no text") for image in images if image not in groups
        ]
        return [sample for image in images for sample in groups.get(image, ())]

    def _split(self, given: Splits, pool: list[Sample], earlier_splits: Mapping[str, str]) -> Splits:
        everything = [*pool, *(sample for samples in given.values() for sample in samples)]
        splitter = Splitter(everything, self.as_first_release)
        while True:
            whole, left_out = splitter.complete(given, pool)
            if earlier_splits:
                whole = self._as_before(whole, splitter, earlier_splits)
            splits = {split: cut(whole[split], split, self.settings) for split in SPLITS}
            self._check(sample.image for samples in splits.values() for sample in samples)
            # In a small set, a split's only image may be a broken one. Then another takes its place.
            broken = {
                sample.image
                for split, samples in splits.items()
                if (split == "train" or split not in given) and not any(map(self._is_usable, samples))
                for sample in samples
            }
            if not broken or sum(isinstance(result, str) for result in self.checked.values()) > TOLERATED_SKIPS:
                break
            pool = [sample for sample in pool if sample.image not in broken]
            given = {split: [s for s in samples if s.image not in broken] for split, samples in given.items()}
        self.reader.set_aside += left_out
        marked = {*given, *(sample.split for sample in everything)}
        if not marked >= {"val", "test"} and (alike := splitter.hashed_with_folders()):
            self.notes[
                f"{self.settings.images}: {len(alike):,} images share their file names ({examples(alike, 2)}), so "
                "their folders decide their splits too. To keep a patient's images together, add a `group` column."
            ] = None
        self._check_groups(splitter, everything, splits, left_out)
        return splits

    def _as_before(self, splits: Splits, splitter: Splitter, earlier_splits: Mapping[str, str]) -> Splits:
        self._check(sample.image for samples in splits.values() for sample in samples)
        digests = {image: result.digest for image, result in self.checked.items() if isinstance(result, Checked)}
        earlier = {image: earlier_splits[d].split("+") for image, d in digests.items() if d in earlier_splits}
        splits, moved = splitter.as_before(splits, earlier)
        if moved:
            self.notes[
                f"{self.settings.images}: {len(moved):,} images keep the split that they or their group had in the "
                f"earlier run, though today's files would give another: {examples(moved)}"
            ] = None
        return splits

    def _check_groups(self, splitter: Splitter, samples: list[Sample], splits: Splits, left_out: list[Skipped]) -> None:
        source = (self.sources or self.settings.train)[0]
        if count := len(set(splitter.groups.values())):
            if not all(splits.values()) or 2 * len(left_out) > len(splitter.groups):
                raise FedaimError(
                    f"{source}: its {count:,} groups cannot be kept apart in three splits without leaving out "
                    f"most images. {_NO_GROUPS}"
                )
        elif self.settings.columns.group is None:
            for header in (header for header in samples[0].columns if fold(header) in _PATIENT_HEADERS):
                values = [{sample.columns.get(header) or None for sample in splits[split]} for split in SPLITS]
                if shared := (values[0] & (values[1] | values[2])) - {None}:
                    self.notes[
                        f"{source}: {len(shared):,} values of '{header}' are both in training and held out. "
                        f'To keep each in one split, set columns = {{ group = "{header}" }}.'
                    ] = None

    def _check(self, images: Iterable[str]) -> None:
        new = [image for image in dict.fromkeys(images) if image not in self.checked]
        root, packed = self.folder.root, self.folder.packed.places
        stored = {image: packed.get(image) or OnDisk(root / image) for image in new if image not in self.missing}
        results = check_images(stored, root) if stored else {}
        for image in new:
            result = results.get(image) or self.missing[image]
            if self.as_first_release and isinstance(result, Checked) and NEWLY_READABLE in result.remarks:
                result = "could not be read when this run began"
            self.checked[image] = result

    def _is_usable(self, sample: Sample) -> bool:
        return isinstance(self.checked[sample.image], Checked)

    def verify(self, splits: Splits) -> Dataset:
        images = dict.fromkeys(sample.image for samples in splits.values() for sample in samples)
        self._check(images)
        good = {image: result for image in images if isinstance(result := self.checked[image], Checked)}
        unusable = [Skipped(image, result) for image, result in self.checked.items() if isinstance(result, str)]
        for split, samples in splits.items():
            if split != "test" or any(sample.references for sample in samples):
                blank = [sample for sample in samples if not sample.references]
                if len(blank) < len(samples):
                    unusable += [Skipped(sample.image, "has no caption or answer") for sample in blank]
                    samples = [sample for sample in samples if sample.references]
            splits[split] = with_unique_ids([sample for sample in samples if sample.image in good])
        badly_named = [Skipped(printable(name), NOT_UTF8) for name in self.folder.badly_named]
        self._stop_if_many(self.reader.skipped, self.rows_read + len(self.reader.skipped))
        self._stop_if_many(unusable, len(self.checked), badly_named)
        unused = [Skipped(image, reason) for image, reason in self.missing.items() if image not in self.checked]
        named, packed = set(self.found.values()), self.folder.packed.places
        return Dataset(
            self.folder.root,
            splits,
            {image: result.digest for image, result in good.items()},
            [*self.reader.skipped, *unusable, *unused, *dict.fromkeys([*badly_named, *self.reader.set_aside])],
            packed={image: packed[image] for image in good if image in packed},
            notes=[*self.notes, *self.folder.notes, *warnings_on(good)],
            unnamed=[image for image in (*self.folder.images, *packed) if image not in named],
        )

    def _stop_if_many(self, skipped: list[Skipped], total: int, causes: Sequence[Skipped] = ()) -> None:
        if len(skipped) > min(max(TOLERATED_SKIPS, TOLERATED_SHARE * total), total / 2):
            needs_extra = any("pip install" in skip.reason for skip in skipped[:3])
            raise FedaimError(
                f"{self.folder.root}: {len(skipped):,} of {total:,} items cannot be used: "
                f"{_examples([*causes[:1], *skipped], 3)}."
                + ("" if needs_extra else " Check that `images` is the right folder, then mend or remove them.")
            )

    def _check_complete(self, dataset: Dataset) -> None:
        settings = self.settings
        for split in SPLITS:
            source = (getattr(settings, split) or self.sources or settings.train)[0]
            if not dataset.splits[split]:
                lost = f" (skipped: {_examples(dataset.skipped, 3)})" if dataset.skipped else ""
                fix = "`limit` and `shard`" if settings.limit or settings.shard else "its split column and file names"
                raise FedaimError(f"{source}: leaves no {split} images{lost}. Add images, or check {fix}.")
            if split != "test" and not dataset.splits[split][0].references:
                raise FedaimError(
                    f"{source}: has no {'answers' if settings.task == 'vqa' else 'captions'} for {split}. Name "
                    'their column in `columns`, or list both VQA files: ["questions.json", "annotations.json"].'
                )


def _joined(samples: list[Sample]) -> Sample:
    references = tuple(text for sample in samples for text in sample.references)
    return replace(samples[0], references=references, columns=reduce(agreed_columns, (s.columns for s in samples)))
