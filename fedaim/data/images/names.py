"""Finds the image that a written name means, among a list of paths."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from fedaim.data.images.files import without_suffix


def fold_name(name: str) -> str:
    """Windows ignores letter case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()


class Match(NamedTuple):
    images: list[str]  # more than one if the name is ambiguous
    dropped: str = ""  # the start of the written path that none of them has, folded


class ImageNames:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    @cached_property
    def _indexes(self) -> tuple[dict[str, list[str]], dict[str, list[str]], dict[int, list[str]]]:
        by_path, by_tail, by_number = defaultdict(list), defaultdict(list), defaultdict(list)
        for name in sorted(self._names):
            folded = fold_name(name)
            for path in dict.fromkeys((folded, without_suffix(folded))):
                parts = path.split("/")
                if path == folded or len(parts) > 1:
                    by_path[path].append(name)
                for start in range(len(parts)):
                    by_tail["/".join(parts[start:])].append(name)
            if number := re.search(r"[0-9]{1,18}$", without_suffix(folded)):
                by_number[int(number[0])].append(name)
        return by_path, by_tail, by_number

    def find(self, written: str) -> Match:
        """From a path, its tail, either without the suffix, a COCO id, or a path that starts higher up."""
        if written in self._names:
            return Match([written])
        (by_path, by_tail, by_number), name = self._indexes, fold_name(written)
        if images := by_path.get(name) or by_tail.get(name):
            return Match(images)
        if re.fullmatch(r"[0-9]{1,18}", name):
            return Match(by_number.get(int(name), []))
        # As "val2014/x.jpg" does for a folder of val2014 alone. Only a whole path fits: "a/x.jpg" is not "b/x.jpg".
        for slash in re.finditer("/", name):
            rest = name[slash.end() :]
            if images := by_path.get(rest) or [image for image in by_tail.get(rest, ()) if "/" not in image]:
                return Match(images, name[: slash.start()])
        return Match([])
