"""A site's `exclude` list: the files and groups that have been withdrawn, and whose rows count as deleted."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from fedaim.data.annotations.columns import fold
from fedaim.data.annotations.text_files import read_text
from fedaim.data.assignment import PATIENT_HEADERS
from fedaim.data.history import History, group_key
from fedaim.data.images.checks import Checked, check_images
from fedaim.data.images.files import has_image_suffix, without_suffix
from fedaim.data.images.folder import ImageFolder
from fedaim.data.images.names import fold_name
from fedaim.data.images.several import JOIN, apart_from_span
from fedaim.data.samples import Dataset, Sample, Withdrawn, examples
from fedaim.errors import FedaimError
from fedaim.settings.data import DataSettings


def listed_lines(settings: DataSettings) -> dict[str, int]:
    """Each name, with the number of its line."""
    lines = read_text(settings.exclude, settings.encoding).splitlines() if settings.exclude else []
    names = (re.split(r"(?:^|\s)#(?:\s|$)", line)[0].strip(' \t",;') for line in lines)
    return {name: number for number, name in enumerate(names, 1) if name}


class Exclusion:
    """Finds what the list names among the samples of one task."""

    def __init__(
        self, settings: DataSettings, folder: ImageFolder, samples: Sequence[Sample], history: History
    ) -> None:
        self._settings, self._folder = settings, folder
        self._images: set[str] = set()
        lines, files, is_known = listed_lines(settings), set(history.copies), {}
        in_group, under_name = _by_group(samples if lines else ()), _by_name(samples if lines else ())
        for line, number in lines.items():
            images, earlier = set(in_group.get(fold_name(line), ())), set(history.groups.get(group_key(line), ()))
            if has_image_suffix(line) or not (images or earlier):  # the group "12" is not the file 12.png
                name = line.replace("\\", "/").removeprefix("./").rstrip("/")
                images |= under_name.get(fold_name(name), set())
                if not images and (found := self._located(line, number)):
                    images = {found, *under_name.get(fold_name(found), ())}
                earlier.update(history.files_of(name))
            self._images |= images
            files |= earlier
            is_known[group_key(line)] = bool(images or earlier)
        checked = self._checked(self._images)
        files.update(*(one.files or [one.digest] for one in checked.values()))
        if history.copies:
            every = self._checked(sample.image for sample in samples)
            copies = {i: one for i, one in every.items() if not history.copies.isdisjoint(one.files or [one.digest])}
            self._images |= copies.keys()
            checked |= copies
        earlier_samples = (digests[0] for digests in history.names.values() if not files.isdisjoint(digests))
        whole = frozenset([*earlier_samples, *(one.digest for one in checked.values())])
        self.withdrawn = Withdrawn(is_known, frozenset(files), whole)

    def _located(self, line: str, number: int) -> str | None:
        try:
            return self._folder.locate(line)
        except FedaimError as error:
            raise FedaimError(f"{self._settings.exclude}, line {number}: {error}") from None

    def _checked(self, images: Iterable[str]) -> dict[str, Checked]:
        """Apart from the site's other images, so that a withdrawn one is never reported by name."""
        stored = {image: self._folder.stored(image) for image in dict.fromkeys(images) if self._is_there(image)}
        results = check_images(stored, self._folder.root, self._settings.view) if stored else {}
        return {image: result for image, result in results.items() if isinstance(result, Checked)}

    def _is_there(self, image: str) -> bool:
        """A name that was not found is still as the annotations wrote it, and may lead anywhere."""
        return all(map(self._folder.holds, apart_from_span(image)[0].split(JOIN)))

    def remaining(self, samples: list[Sample]) -> list[Sample]:
        return [sample for sample in samples if sample.image not in self._images]

    def unmentioned(self, dataset: Dataset) -> Dataset:
        """Without the withdrawn files' names in what a report would show."""
        return replace(
            dataset,
            withdrawn=self.withdrawn,
            skipped=[skip for skip in dataset.skipped if skip.item not in self._images],
            notes=[_without(self._images, note) for note in dataset.notes],
            unnamed=[image for image in dataset.unnamed if image not in self._images],
        )


def _by_group(samples: Iterable[Sample]) -> dict[str, set[str]]:
    """A column of patients counts even where it is not set as the group."""
    images = defaultdict(set)
    for sample in samples:
        patients = (value for header, value in sample.columns.items() if fold(header) in PATIENT_HEADERS)
        for group in filter(None, (sample.group, *patients)):
            images[fold_name(group)].add(sample.image)
    return images


def _by_name(samples: Iterable[Sample]) -> dict[str, set[str]]:
    """By its own path, and by each folder that it lies in. A file that has been deleted is found only in this way."""
    images = defaultdict(set)
    for image in {sample.image for sample in samples}:
        paths = [PurePosixPath(part) for part in apart_from_span(image)[0].split(JOIN)]
        folders = (str(folder) for path in paths for folder in path.parents[:-1])
        for name in (image, *folders, *map(str, paths), *(without_suffix(str(path)) for path in paths)):
            images[fold_name(name)].add(image)
    return images


def _without(names: Collection[str], note: str) -> str:
    for name in (name for name in names if has_image_suffix(name) and name in note):
        note = re.sub(rf"(?<![\w/.-]){re.escape(name)}", "a withdrawn file", note)
    return note


def exclusion_notes(settings: DataSettings, dataset: Dataset, history: History) -> list[str]:
    """They go by the numbers of lines, as a report must not name who has withdrawn."""
    back, notes = len(dataset.splits_by_content().keys() & set(history.withdrawn)), []
    if back and not settings.exclude:
        raise FedaimError(
            f"{settings.images}: has {back:,} files that were withdrawn in an earlier run, and `exclude` is not set. "
            "Set it as it was. To use the files again, take them off that list."
        )
    if back:
        notes.append(f"{settings.exclude}: no longer names {back:,} files that were withdrawn, so they are used again.")
    lines = listed_lines(settings)
    if unknown := [str(number) for line, number in lines.items() if not dataset.withdrawn.lines.get(group_key(line))]:
        notes.append(
            f"{settings.exclude}, line {examples(unknown, 10)}: names no file or group that is known here. "
            "Check its spelling, unless that data has been deleted."
        )
    return notes
