"""What every reader produces, whatever the file looked like."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from PIL.Image import Image

from fedaim.data.containers.stored import OnDisk, Stored
from fedaim.data.images.loading import load_image
from fedaim.settings.base import Split


class TrueBox(NamedTuple):
    category: str
    box: tuple[float, float, float, float]  # left, top, right, bottom, as shares of the image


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


@dataclass(frozen=True, slots=True)
class Skipped:
    item: str
    reason: str


def examples(names: Sequence[str], count: int = 3, separator: str = ", ") -> str:
    return separator.join([*names[:count], *["..."] * (len(names) > count)])


@dataclass
class Dataset:
    """A site's samples. Every image they name exists and can be read."""

    folder: Path
    splits: dict[Split, list[Sample]]
    digests: dict[str, str]  # image > SHA-256 of its file, in hex
    skipped: list[Skipped] = field(default_factory=list)
    packed: dict[str, Stored] = field(default_factory=dict)  # the images that lie in an archive or a Parquet file
    notes: list[str] = field(default_factory=list)  # what the user should know about how the files were read
    unnamed: list[str] = field(default_factory=list)  # images in the folder that no annotation names

    def images(self, split: Split) -> list[str]:
        return list(dict.fromkeys(sample.image for sample in self.splits[split]))

    def open_image(self, image: str, at_least: int = 1024) -> Image:
        """Upright RGB, wherever it is stored. A large picture comes back smaller, its sides still `at_least` long."""
        return load_image(self.stored(image), at_least)

    def stored(self, image: str) -> Stored:
        return self.packed.get(image) or OnDisk(self.folder / image)

    def splits_by_content(self) -> dict[str, str]:
        """Image digest > its split, for a later run to keep. An image in two splits has both, as in "train+test"."""
        found = defaultdict(list)
        for split in self.splits:
            for digest in dict.fromkeys(self.digests[image] for image in self.images(split)):
                found[digest].append(split)
        return {digest: "+".join(splits) for digest, splits in found.items()}

    def content_id(self) -> str:
        """Changes with any image, text or split, and not when the folder moves."""
        digest = hashlib.sha256()
        for split, samples in self.splits.items():
            for s in samples:
                parts = [split, self.digests[s.image], s.question, s.references, *s.objects]
                digest.update(json.dumps(parts).encode())
        return digest.hexdigest()
