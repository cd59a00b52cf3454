"""Finds the image that a written name means, among a list of paths."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from fedaim.data.images.files import without_suffix
from fedaim.data.split_names import split_named

_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})")
_SPLIT_WORD = re.compile(r"(train|val|test|unlabeled)[a-z]*[0-9]*")


def fold_name(name: str) -> str:
    """Windows ignores letter case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()


def folder_above(image: str, tail: str) -> str:
    """The folders that `image` has before the end of its path."""
    return "/".join(image.split("/")[: max(0, image.count("/") - tail.count("/"))])


class Match(NamedTuple):
    images: list[str]  # more than one if the name is ambiguous
    dropped: str = ""  # the start of the written path that none of them has, folded
    is_by_number: bool = False

    @property
    def looseness(self) -> int:
        return 2 if self.is_by_number else bool(self.dropped)


class ImageNames:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)
        self._recurs_in: dict[frozenset[str], bool] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    @cached_property
    def _indexes(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        by_path, by_tail = defaultdict(list), defaultdict(list)
        for name in sorted(self._names):
            folded = fold_name(name)
            for path in dict.fromkeys((folded, without_suffix(folded))):
                parts = path.split("/")
                if path == folded or len(parts) > 1:
                    by_path[path].append(name)
                for start in range(len(parts)):
                    by_tail["/".join(parts[start:])].append(name)
        return by_path, by_tail

    @cached_property
    def recur(self) -> set[str]:
        """The images whose file names or numbers another folder has too."""
        if not any("/" in name for name in self._names):
            return set()
        alike = [*self._indexes[1].values(), *self._by_number.values()]
        return {name for names in alike if len({n.rpartition("/")[0] for n in names}) > 1 for name in names}

    def recurs_in(self, folders: frozenset[str]) -> bool:
        if folders not in self._recurs_in:
            starts = tuple(f"{folder}/" for folder in folders)
            self._recurs_in[folders] = any(name.startswith(starts) for name in self.recur)
        return self._recurs_in[folders]

    def folders_with_namesakes(self, images: Iterable[str]) -> dict[str, str]:
        """Those that hold other versions of these images, as "masks" does with masks/1.png; each with an example."""
        found = ((other, image) for image in images for other in self._indexes[1].get(fold_name(image), ()))
        return {above: image for other, image in found if (above := folder_above(other, image))}

    @cached_property
    def frames(self) -> set[str]:
        """The images whose numbers start again in each numbered folder. Those are places in a sample, and no ids."""
        folders = {name.rpartition("/")[0] for name in self._names}
        numbered = {at for at in folders if at[-1:].isdecimal() and not split_named(at.rpartition("/")[2])}
        holders = (
            {name.rpartition("/")[0] for name in names} & numbered for names in self._by_number.values() if numbered
        )
        restarting = {at for found in holders if len(found) > 1 for at in found} if numbered else set()
        return {name for name in self._names if name.rpartition("/")[0] in restarting}

    @cached_property
    def _case_matters(self) -> bool:
        """As it does in YouTube's ids, once two names differ in nothing else."""
        return any(len({*map(fold_name, names)}) < len(names) for names in self._indexes[0].values())

    @cached_property
    def _numbered(self) -> dict[str, tuple[str, str]]:
        """For each name that ends in a number: what stands before it, less any split, and its digits."""
        stems = {name: without_suffix(fold_name(name)).rpartition("/")[2] for name in sorted(self._names)}
        found = ((name, _NUMBERED.fullmatch(stem)) for name, stem in stems.items())
        return {name: (_SPLIT_WORD.sub("", match[1]), match[2]) for name, match in found if match}

    @cached_property
    def _by_number(self) -> dict[int, list[str]]:
        found = defaultdict(list)
        for name, (_, digits) in self._numbered.items():
            found[int(digits)].append(name)
        return found

    @cached_property
    def _id_patterns(self) -> set[str]:
        """What stands before a number that is an id. That of "patient12_view3" or of a hash is none."""
        counts = Counter(start for start, _ in self._numbered.values())
        plain = {start for start in counts if not re.search("[0-9]", start)}
        if usual := {start for start, count in counts.items() if 2 * count > len(self._numbered)}:
            shapes = Counter(re.sub("[0-9]+", "0", start) for start in counts)
            usual = {start for start in usual if shapes[re.sub("[0-9]+", "0", start)] == 1}
            return usual if len(self._numbered) > 1 else plain
        return plain if len(plain) == len(counts) and len(self._by_number) == len(self._numbered) else set()

    def find(self, written: str) -> Match:
        """From a path, its tail, either without the suffix, a COCO id, or a path that starts higher up."""
        if written in self._names:
            return Match([written])
        (by_path, by_tail), name = self._indexes, fold_name(written)
        if images := by_path.get(name) or by_tail.get(name):
            return Match(self._in_its_case(images, written))
        if re.fullmatch(r"[0-9]{1,18}", name):
            if len(images := self._by_number.get(int(name), [])) == 1:
                start, digits = self._numbered[images[0]]
                images = images if start in self._id_patterns and digits.endswith(name) else []
            return Match(images, is_by_number=True)
        # As "val2014/x.jpg" does for a folder of val2014 alone. Only a whole path fits: "a/x.jpg" is not "b/x.jpg".
        for slash in re.finditer("/", name):
            rest = name[slash.end() :]
            if images := by_path.get(rest) or [image for image in by_tail.get(rest, ()) if "/" not in image]:
                return Match(self._in_its_case(images, written), name[: slash.start()])
        return Match([])

    def _in_its_case(self, images: list[str], written: str) -> list[str]:
        if not self._case_matters:
            return images
        stem = without_suffix(written.rpartition("/")[2])
        same = [image for image in images if stem in (last := image.rpartition("/")[2], without_suffix(last))]
        return same or (images if len(images) > 1 else [])
