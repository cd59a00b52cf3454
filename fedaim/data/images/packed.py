"""Names the images that lie inside archives, Parquet files and cells of text."""

import base64
import hashlib
import posixpath
import re
from pathlib import Path
from typing import Any

from fedaim.data.containers.archives import ARCHIVE_SUFFIXES, archive_files, is_archive
from fedaim.data.containers.parquet_images import InParquet, ListedImage, image_columns, is_parquet, list_images_in
from fedaim.data.containers.stored import InMemory, Stored
from fedaim.data.images.files import is_utf8, may_be_image

# A data URL's start, or how the first bytes of a JPEG or PNG file are spelt.
_BASE64 = re.compile(r"data:[\w/+.-]*;base64,|(?=(?:/9j/|iVBORw0KGgo)[\w+/]{50})")
_ARROW_SHARD = re.compile(r"(^|/)(?!cache-)[^/]*\.arrow$")  # Hugging Face keeps its working copies beside them


def is_shard(name: str) -> bool:
    return name.lower().endswith((*ARCHIVE_SUFFIXES, ".parquet")) or bool(_ARROW_SHARD.search(name))


def may_hold_base64(text: str) -> bool:
    return "/9j/" in text or "iVBORw0KGgo" in text or ";base64," in text


class PackedImages:
    """A name starts with that of the file that holds the image, since shards often repeat one another's names."""

    def __init__(self) -> None:
        self.places: dict[str, Stored] = {}
        self._prefixes: dict[Path, str] = {}
        self._by_content: dict[tuple[str, str], str] = {}
        self._made_up: set[str] = set()

    def named_by_people(self) -> list[str]:
        """A name that we made up from a digest matches nothing but itself."""
        return [name for name in self.places if name not in self._made_up]

    def prefix(self, file: Path, with_own_name: bool = True) -> str:
        if file not in self._prefixes:
            tails = ("/".join(file.parts[start:]) + "/" for start in reversed(range(len(file.parts))))
            taken = set(self._prefixes.values())
            self._prefixes[file] = next(tail for tail in tails if tail not in taken) if with_own_name else ""
        return self._prefixes[file]

    def add_all(self, file: Path, with_own_name: bool = True) -> None:
        """Nothing is added twice."""
        if file in self._prefixes:
            return
        prefix = self.prefix(file, with_own_name)
        if is_archive(file):
            members = archive_files(file).items()
            self.places |= {prefix + name: at for name, at in members if may_be_image(name) and is_utf8(name)}
        elif is_parquet(file):
            for column in image_columns(file)[:1]:
                for row, images in enumerate(list_images_in(file, column)):
                    self.add_row(file, column, row, images)

    def add_row(self, file: Path, column: str, row: int, images: list[ListedImage], called: str = "") -> list[str]:
        """The names of a Parquet row's images. One that recurs, as it does for each question, keeps its name."""
        names = []
        for item, (path, digest) in enumerate(images):
            path = (path or called).replace("\\", "/")
            if digest and (path, digest) not in self._by_content:
                inside = posixpath.normpath(f"/{path}").lstrip("/") or digest[:16]
                name = self.prefix(file) + inside
                if name in self.places:  # another image under the same path
                    name = f"{self.prefix(file)}{digest[:16]}/{inside}"
                self._by_content[path, digest] = name
                self._made_up.update([name] * (not path))
                self.places[name] = InParquet(file, f"{column}, row {row + 1}, image {item + 1}", row, column, item)
            names.append(self._by_content[path, digest] if digest else path)
        return names

    def named(self, cell: Any, file: Path) -> Any:
        """A cell of `file`, with a name in place of each image that it holds as base64."""
        if isinstance(cell, list):
            return [self.named(item, file) if isinstance(item, str) else item for item in cell]
        if not isinstance(cell, str) or not (start := _BASE64.match(cell)):
            return cell
        try:
            content = base64.b64decode(cell[start.end() :])
        except ValueError:
            content = b""  # checking it will say that it is empty
        digest = hashlib.sha256(content).hexdigest()
        on_disk = next(place for place in (file, *file.parents) if place.exists())  # `file` may be in an archive
        self.places.setdefault(name := f"base64/{digest[:16]}", InMemory(on_disk, digest, content=content))
        self._made_up.add(name)
        return name
