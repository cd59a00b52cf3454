"""Finds the file that an annotation means, and never one outside the images folder."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from pathlib import Path, PureWindowsPath

from fedaim.errors import FedaimError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")


def list_images(folder: Path) -> list[str]:
    """Sorted POSIX paths inside `folder`, hidden files aside."""
    found, visited = [], set()
    for parent, children, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(child for child in children if not child.startswith("."))
        inside = Path(parent).relative_to(folder)
        found += [
            (inside / name).as_posix()
            for name in files
            if name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith(".")
        ]
    return sorted(found)


def fold_name(name: str) -> str:
    """Windows ignores letter case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()


class ImageFolder:
    def __init__(self, root: Path, follow_links: bool = False) -> None:
        if not root.is_dir():
            raise FedaimError(f"{root}: is not a folder. Set `images` to the folder of photographs.")
        self.root, self._follow_links = root.resolve(), follow_links
        self._files = set(list_images(root))
        self._by_tail: dict[str, list[str]] = defaultdict(list)
        self._by_path: dict[str, list[str]] = defaultdict(list)
        self._by_number: dict[int, list[str]] = defaultdict(list)
        for file in sorted(self._files):
            parts = fold_name(file).split("/")
            self._by_path["/".join(parts)].append(file)
            for start in range(len(parts)):
                self._by_tail["/".join(parts[start:])].append(file)
            stem = parts[-1].rpartition(".")[0]
            self._by_tail[stem].append(file)
            if number := re.search(r"[0-9]{1,18}$", stem):
                self._by_number[int(number[0])].append(file)

    def locate(self, written: str) -> str | None:
        """The path inside the folder, from a path, its tail, a bare stem or a COCO id."""
        name = posixpath.normpath(written.replace("\\", "/"))
        if name.startswith("/"):
            name = os.path.relpath(Path(posixpath.dirname(name)).resolve() / Path(name).name, self.root)
        if name.split("/")[0] == ".." or PureWindowsPath(name).is_absolute():
            raise FedaimError(
                f"the image path '{written}' leads out of {self.root}. Write paths relative to that folder."
            )
        matches = [name] if name in self._files else self._near(fold_name(name))
        if len(matches) > 1:
            raise FedaimError(
                f"the image '{written}' could be {matches[0]} or {matches[1]} in {self.root}. "
                "Write its whole path inside that folder."
            )
        if matches and not self._follow_links and not (self.root / matches[0]).resolve().is_relative_to(self.root):
            raise FedaimError(
                f"the image '{written}' is a link that leads out of {self.root}. "
                "If you trust the folder, set follow_links = true."
            )
        return matches[0] if matches else None

    def _near(self, name: str) -> list[str]:
        if matches := self._by_path.get(name) or self._by_tail.get(name):
            return matches
        if re.fullmatch(r"[0-9]{1,18}", name):
            return self._by_number.get(int(name), [])
        # The annotation may start above the folder, as "val2014/x.jpg" does for a folder of val2014 alone.
        while "/" in name:
            name = name.partition("/")[2]
            if name in self._by_path:
                return self._by_path[name]
        return []
