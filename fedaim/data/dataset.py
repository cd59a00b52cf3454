"""Loads one site's data and checks every image before any long work starts."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import chain
from pathlib import Path

from fedaim.data.annotations.boxes import read_boxes
from fedaim.data.annotations.columns import TASK_FIELDS, agreed_columns
from fedaim.data.annotations.name_lists import read_name_lists
from fedaim.data.annotations.patterns import expanded
from fedaim.data.annotations.readers import NoSamples, Reader, without_cycle_collection
from fedaim.data.assignment import Assignment
from fedaim.data.containers.stored import OnDisk
from fedaim.data.exclusion import Exclusion, exclusion_notes
from fedaim.data.findings import with_reports
from fedaim.data.history import History
from fedaim.data.images.checks import Checked, warnings_on
from fedaim.data.images.decoding import BLANK, VIEWED
from fedaim.data.images.files import NOT_UTF8, printable
from fedaim.data.images.folder import ImageFolder
from fedaim.data.images.several import apart_from_span
from fedaim.data.images.site import SiteImages
from fedaim.data.samples import Dataset, Sample, Skipped
from fedaim.data.skips import NO_REFERENCES, first_skips, stop_if_many
from fedaim.data.splits import Splits, by_image, with_unique_ids
from fedaim.data.stored_samples import stored_samples
from fedaim.errors import FedaimError
from fedaim.machine.terminal import log
from fedaim.settings.base import OTHER_TASK, SPLITS, Split
from fedaim.settings.data import DataSettings
from fedaim.settings.view import DEFAULT_VIEW, EARLIER_VIEW, View


def load_dataset(settings: DataSettings, history: History | None = None) -> Dataset:
    history = history or History()
    loader = _Loader(settings)
    try:
        dataset = _with_other_task(loader.load(history), settings, history)
    except FedaimError:
        if (as_begun := _as_begun(settings, history)) is None:
            for note in loader.reader.findings.notes:  # what was assumed may be the cause
                log.warning("%s", note)
            raise
        dataset = as_begun
    withdrawn = dataset.withdrawn.files
    if withdrawn - history.copies and not withdrawn.isdisjoint(dataset.splits_by_content()):
        # A withdrawn file is still there: under another name, within a series, or for the other task.
        return load_dataset(settings, replace(history, copies=withdrawn))
    if history.content_id and dataset.content_id() != history.content_id:
        dataset = _as_begun(settings, history) or dataset
    if settings.exclude or history.withdrawn:
        dataset.notes += exclusion_notes(settings, dataset, history)
    return _noted(_with_findings(replace(dataset, settings=settings), settings))


def _with_other_task(first: Dataset, settings: DataSettings, history: History) -> Dataset:
    """A file or a group that both tasks use has the first task's split."""
    if settings.also is None:
        return first
    own = {key: getattr(settings, key) for key in DataSettings.model_fields} | dict(settings.also)
    other = DataSettings.model_validate(own | {"task": OTHER_TASK[settings.task], "boxes": (), "also": None})
    second = _Loader(other, first.view).load(history.with_task(first), f"for {settings.task}")
    return _together(first, second)


def _together(first: Dataset, second: Dataset) -> Dataset:
    return replace(
        first,
        also=second.splits,
        digests=second.digests | first.digests,
        packed=second.packed | first.packed,
        lengths=second.lengths | first.lengths,
        files=second.files | first.files,
        groups={g: first.groups.get(g, set()) | second.groups.get(g, set()) for g in first.groups | second.groups},
        viewed=second.viewed | first.viewed,
        blank=second.blank | first.blank,
        withdrawn=first.withdrawn | second.withdrawn,
        skipped=list(dict.fromkeys(first.skipped + second.skipped)),
        notes=list(dict.fromkeys(first.notes + second.notes)),
        unnamed=sorted(set(first.unnamed) & set(second.unnamed)),
    )


def _as_begun(settings: DataSettings, history: History) -> Dataset | None:
    """The data that a run began with in another release, if the files are as they were then."""
    with suppress(FedaimError):
        if stored := history.samples and stored_samples(history.samples, settings):
            first, second = (
                _Loader(settings, stored.view).as_stored(splits) for splits in (stored.splits, stored.also)
            )
            dataset = _together(first, second)
        elif history.content_id and settings.view == DEFAULT_VIEW:  # 0.1 and 0.2 stored none, and had their own view
            dataset = _with_other_task(_Loader(settings, EARLIER_VIEW).load(history), settings, history)
        else:
            return None
        if dataset.content_id() == history.content_id:
            dataset.notes.append(
                f"{settings.images}: this run keeps the samples, splits and pixels that it began with. A new run "
                "would read the files differently: `fedaim data check` shows how."
            )
            return dataset
    return None


def load_test_set(settings: DataSettings, view: View | None = None) -> Dataset:
    """All of `settings.test`, or its test rows if it marks some as such. `view` is a stored model's."""
    loader = _Loader(settings, view=view)
    samples = loader.read(settings.test)
    loader.images.locate([(settings.test[0], [sample.image for sample in samples])])
    samples = loader.located(samples)
    dataset = loader.verify({"test": [sample for sample in samples if sample.split == "test"] or samples})
    return _noted(_with_findings(dataset, settings))


def _with_findings(dataset: Dataset, settings: DataSettings) -> Dataset:
    if settings.task != "captioning":
        return dataset
    read = with_reports(list(dataset.splits.values()), settings)
    return replace(dataset, splits=dict(zip(dataset.splits, read, strict=True)))


def _noted(dataset: Dataset) -> Dataset:
    for note in dataset.notes:
        log.warning("%s", note)
    return dataset


class _Loader:
    def __init__(self, settings: DataSettings, view: View | None = None) -> None:
        self.settings = settings
        self.sources = settings.annotations or (() if settings.train else (settings.images,))
        self.folder = ImageFolder(settings.images, settings.follow_links)
        self.reader = Reader(
            settings.task,
            settings.columns,
            settings.encoding,
            narrow=self.folder.narrowed,
            packed=self.folder.packed,
            join_lines=settings.join_lines,
        )
        self.images = SiteImages(self.folder, view or settings.view)
        self.rows_read = 0

    def load(self, history: History, when: str = "in the earlier run") -> Dataset:
        settings = self.settings
        pool = self._pool()
        files = {split: paths for split in SPLITS if (paths := getattr(settings, split))}
        lists = {split: names for split, paths in files.items() if pool and (names := self._name_lists(split, paths))}
        tables = {split: self.read(paths) for split, paths in files.items() if split not in lists}
        boxes = {file: read_boxes(file, settings.encoding) for file in settings.boxes}
        self._check_columns()
        self.images.locate(
            [(source, [sample.image for sample in pool]) for source in self.sources[:1]]
            + [(files[split][0], [sample.image for sample in samples]) for split, samples in tables.items()]
            + [(files[split][0], names) for split, names in lists.items()]
            + [(file, list(found)) for file, found in boxes.items()]
        )
        pool = self.located(pool)
        given = {split: self._own_rows(split, self.located(samples)) for split, samples in tables.items()}
        given |= {split: self._listed(names, files[split][0], pool) for split, names in lists.items()}
        exclusion = Exclusion(settings, self.folder, [*pool, *chain(*given.values())], history)
        pool, given = exclusion.remaining(pool), {split: exclusion.remaining(some) for split, some in given.items()}
        assignment = Assignment(settings, self.images, self.reader.findings.notes)
        splits = assignment.split(given, pool, history, when)
        self.reader.set_aside += assignment.left_out
        dataset = exclusion.unmentioned(replace(self.verify(splits), groups=assignment.groups))
        self._check_complete(dataset)
        for file, found in boxes.items():
            objects = {self.images.name_of(image): listed for image, listed in found.items()}
            train = dataset.splits["train"]
            if not any(sample.image in objects for sample in train):
                dataset.notes.append(f"{file}: has no box in any training image.")
            dataset.splits["train"] = [replace(s, objects=(*s.objects, *objects.get(s.image, ()))) for s in train]
        return dataset

    def as_stored(self, splits: Splits) -> Dataset:
        self.images.locate([(self.folder.root, [sample.image for sample in chain(*splits.values())])])
        return self.verify(dict(splits))

    def _pool(self) -> list[Sample]:
        """The samples that no setting gives a split."""
        settings = self.settings
        try:
            return self.read(self.sources, splits_by_name=True) if self.sources else []
        except NoSamples as error:
            if settings.annotations:
                raise
            raise FedaimError(f"{error} No file to train on is named: set `train` or `annotations`.") from None

    def read(self, files: Sequence[Path], splits_by_name: bool = False) -> list[Sample]:
        samples = self.reader.read(files, splits_by_name)
        self.rows_read += sum(max(1, len(sample.references)) for sample in samples)
        if self.reader.reading.asks and (mute := next((s for s in samples if not s.question), None)):
            raise FedaimError(
                f"{files[0]}: has no question for id {mute.id} (image {mute.image}). Name its column in `columns`, "
                'or list both VQA files: ["questions.json", "annotations.json"].'
            )
        return samples

    def _name_lists(self, split: Split, files: Sequence[Path]) -> list[str] | None:
        names: list[str] = []
        for file in expanded(files):
            if (lists := read_name_lists(file, self.reader.encoding)) is None:
                return None
            if not (listed := lists.get("") or lists.get(split)):
                raise FedaimError(f"{file}: lists no {split} images. Remove the setting `{split}`.")
            names += listed
        return names

    def _check_columns(self) -> None:
        for name, header in self.reader.columns:
            is_missed = header and name in TASK_FIELDS[self.reader.layout] and name not in self.reader.findings.columns
            if is_missed:
                source = (self.sources or self.settings.train)[0]
                raise FedaimError(f"{source}: has no column '{header}' to read the {name} from. Correct `columns`.")

    @without_cycle_collection()
    def located(self, samples: list[Sample]) -> list[Sample]:
        samples = [s if (name := self.images.name_of(s.image)) == s.image else replace(s, image=name) for s in samples]
        if self.reader.reading.asks:
            return samples
        alike = defaultdict(list)  # "a.jpg" and "A.JPG" have turned out to be one image
        for sample in samples:
            alike[sample.image, sample.split].append(sample)
        return [group[0] if len(group) == 1 else _joined(group) for group in alike.values()]

    def _own_rows(self, split: Split, samples: list[Sample]) -> list[Sample]:
        """A file that is given for one split may mark some rows for others."""
        marks = {sample.split for sample in samples}
        if marks <= {"", split}:
            return samples
        if split == "train" and not marks & {"", "train"}:
            raise FedaimError(
                f"{self.settings.train[0]}: its split column marks every row as {' or '.join(sorted(marks))}. "
                'To train on them all the same, set columns = { split = "" }.'
            )
        if split == "train":  # `Splitter` takes the marked rows for the splits that are not given
            others: set[str] = {name for name in SPLITS[1:] if getattr(self.settings, name)}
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
        groups = defaultdict(list)  # a video stands for its segments
        for sample in pool:
            groups[apart_from_span(sample.image)[0]].append(sample)
        images = dict.fromkeys(map(self.images.name_of, names))
        self.reader.skipped += [
            Skipped(image, f"is in {file.name} but has no text") for image in images if image not in groups
        ]
        return [sample for image in images for sample in groups.get(image, ())]

    def verify(self, splits: Splits) -> Dataset:
        images = dict.fromkeys(sample.image for samples in splits.values() for sample in samples)
        self.images.check(chain(*splits.values()))
        checked = self.images.checked
        good = {image: result for image in images if isinstance(result := checked[image], Checked)}
        unusable = [Skipped(*fault) for fault in self.images.faults().items()]
        for split, samples in splits.items():
            if split != "test" or any(sample.references for sample in samples):
                blank = [sample for sample in samples if not sample.references]
                if len(blank) < len(samples):
                    unusable += [Skipped(sample.image, NO_REFERENCES) for sample in blank]
                    samples = [sample for sample in samples if sample.references]
            splits[split] = with_unique_ids([sample for sample in samples if sample.image in good])
        badly_named = [Skipped(printable(name), NOT_UTF8) for name in self.folder.badly_named]
        stop_if_many(self.folder.root, self.reader.skipped, self.rows_read + len(self.reader.skipped))
        stop_if_many(self.folder.root, unusable, len(checked), badly_named)
        unused = [Skipped(image, reason) for image, reason in self.images.missing.items() if image not in checked]
        named, packed = self.images.files_named(), self.folder.packed.places
        return Dataset(
            self.folder.root,
            splits,
            {image: result.digest for image, result in good.items()},
            [*self.reader.skipped, *unusable, *unused, *dict.fromkeys([*badly_named, *self.reader.set_aside])],
            packed={image: at for image in good if not isinstance(at := self.folder.stored(image), OnDisk)},
            lengths={image: result.length for image, result in good.items() if result.length > 1},
            files={image: result.files for image, result in good.items() if result.files},
            notes=[*self.reader.findings.notes, *self.folder.notes, *warnings_on(good)],
            unnamed=[image for image in (*self.folder.images, *packed) if image not in named],
            view=self.images.view,
            viewed=self.images.remarked(VIEWED),
            blank=self.images.remarked(BLANK) & good.keys(),
        )

    def _check_complete(self, dataset: Dataset) -> None:
        settings = self.settings
        for split in SPLITS:
            source = (getattr(settings, split) or self.sources or settings.train)[0]
            if not dataset.splits[split]:
                lost = f" (skipped: {first_skips(dataset.skipped, 3)})" if dataset.skipped else ""
                fix = "`limit` and `shard`" if settings.limit or settings.shard else "its split column and file names"
                fix = f"`exclude`, and {fix}" if dataset.withdrawn.lines else fix
                raise FedaimError(f"{source}: leaves no {split} images{lost}. Add images, or check {fix}.")
            if split != "test" and not dataset.splits[split][0].references:
                raise FedaimError(
                    f"{source}: has no {self.reader.reading.column.removesuffix('s')}s for {split}. Name "
                    'their column in `columns`, or list both VQA files: ["questions.json", "annotations.json"].'
                )


def _joined(samples: list[Sample]) -> Sample:
    references = tuple(text for sample in samples for text in sample.references)
    return replace(samples[0], references=references, columns=reduce(agreed_columns, (s.columns for s in samples)))
