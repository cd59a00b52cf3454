"""What every reader produces, whatever the file looked like."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from PIL.Image import Image

from fedaim.data.containers.stored import OnDisk, Stored
from fedaim.data.images.decoding import Wanted
from fedaim.data.images.frames import read_frames
from fedaim.settings.base import Split
from fedaim.settings.data import DataSettings
from fedaim.settings.view import DEFAULT_VIEW, View

LIST_MARK = " | "  # between the items of a list in `Sample.columns`


class TrueBox(NamedTuple):
    category: str
    box: tuple[float, float, float, float]  # left, top, right, bottom, as shares of the image


class Report(NamedTuple):
    """The findings of a sample whose text is a report."""

    listed: str  # the text of the list that it was read by
    stated: tuple[str, ...]
    labelled: tuple[str, ...] | None  # by people, if its file has their labels
    is_plainly_one: bool  # by its own text alone, whatever the site's other samples are


@dataclass(frozen=True, slots=True)
class Sample:
    """One thing to predict: an image's caption, or the answer to one question about it."""

    id: int | str  # `image_id` or `question_id` in a submission file; unique within a split
    image: str  # as the file names it; in a Dataset, the POSIX path inside the images folder
    references: tuple[str, ...] = ()  # people's captions or answers; none in a blind test set
    question: str = ""
    answer_type: str = ""  # as the file gives it, if it does
    split: str = ""  # likewise
    objects: tuple[TrueBox, ...] = ()
    # The file's other columns, by header. A value is "" where the cell is empty or the sample's rows disagree.
    columns: Mapping[str, str] = field(default_factory=dict, compare=False)
    group: str = ""  # such as a patient; all of a group's samples are in one split
    report: Report | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Skipped:
    item: str
    reason: str


@dataclass(frozen=True)
class Withdrawn:
    """What a site's `exclude` list names. It holds only hashes."""

    lines: Mapping[str, bool] = field(default_factory=dict)  # by `group_key`: whether the line names anything known
    files: frozenset[str] = frozenset()  # digests, also of files that only an earlier run had
    samples: frozenset[str] = frozenset()  # the digests of the samples that hold those files

    def __or__(self, other: "Withdrawn") -> "Withdrawn":
        lines = {line: is_known or other.lines.get(line, False) for line, is_known in self.lines.items()}
        return Withdrawn(lines, self.files | other.files, self.samples | other.samples)


def examples(names: Sequence[str], count: int = 3, separator: str = ", ") -> str:
    return separator.join([*names[:count], *["..."] * (len(names) > count)])


@dataclass
class Dataset:
    """A site's samples. Every image they name exists and can be read."""

    folder: Path
    splits: dict[Split, list[Sample]]
    digests: dict[str, str]  # image > SHA-256 of its file, in hex
    skipped: list[Skipped] = field(default_factory=list)
    packed: dict[str, Stored] = field(default_factory=dict)  # images in an archive, a Parquet file or several files
    notes: list[str] = field(default_factory=list)  # what the user should know about how the files were read
    unnamed: list[str] = field(default_factory=list)  # images in the folder that no annotation names
    lengths: dict[str, int] = field(default_factory=dict)  # of the images that have several frames
    files: dict[str, list[str]] = field(default_factory=dict)  # digests, for the images that are several files
    also: dict[Split, list[Sample]] = field(default_factory=dict)  # the samples of the site's other task
    # By `group_key`, the digests of each group's files. A column of patients counts, and so do rows that are left out.
    groups: dict[str, set[str]] = field(default_factory=dict)
    holdings: dict[str, int] = field(default_factory=dict)  # from a partition: training images, by their value
    view: View = DEFAULT_VIEW
    viewed: set[str] = field(default_factory=set)  # the images whose pixels depend on the view
    blank: set[str] = field(default_factory=set)  # those that come out all black, white or grey
    withdrawn: Withdrawn = field(default_factory=Withdrawn)  # none of which is in the above
    settings: DataSettings | None = None  # that it was read with, if it is all that they name

    def of_both_tasks(self, split: Split) -> list[Sample]:
        return self.splits[split] + self.also[split] if self.also else self.splits[split]

    def other_task(self) -> "Dataset":
        return replace(self, splits=self.also, also={})

    def images(self, split: Split) -> list[str]:
        return list(dict.fromkeys(sample.image for sample in self.of_both_tasks(split)))

    def open_frames(self, image: str, most: int = 1, at_least: int = 1024) -> list[Image]:
        """Upright RGB, wherever it is stored. A large picture comes back smaller, its sides still `at_least` long."""
        return read_frames(self.stored(image), Wanted(most, at_least, view=self.view)).pictures

    def key(self, image: str) -> str:
        """What a cache of features knows it by."""
        return f"{self._as_seen(image)}-{self.lengths[image]}" if image in self.lengths else self._as_seen(image)

    def _as_seen(self, image: str) -> str:
        return self.digests[image] + self.view.mark if image in self.viewed else self.digests[image]

    def contents(self, image: str) -> list[str]:
        """The digest of each of its files."""
        return self.files.get(image) or [self.digests[image]]

    def stored(self, image: str) -> Stored:
        return self.packed.get(image) or OnDisk(self.folder / image)

    def splits_by_content(self) -> dict[str, str]:
        """File digest > its split, for a later run to keep. A file in two splits has both, as in "train+test"."""
        found = defaultdict(list)
        for split in self.splits:
            for digest in dict.fromkeys(chain(*map(self.contents, self.images(split)))):
                found[digest].append(split)
        return {digest: "+".join(splits) for digest, splits in found.items()}

    def content_id(self) -> str:
        """Changes with any image, view, text or split, and not when the folder moves."""
        digest = hashlib.sha256()
        for split in self.splits:
            for s in self.of_both_tasks(split):
                parts = [split, self._as_seen(s.image), s.question, s.references, *s.objects]
                digest.update(json.dumps(parts).encode())
        return digest.hexdigest()
