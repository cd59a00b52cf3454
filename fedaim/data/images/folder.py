"""Finds the file that an annotation means, and never one outside the images folder."""

import filecmp
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, cached_property
from itertools import islice
from pathlib import Path, PurePosixPath, PureWindowsPath
from urllib.parse import unquote

from fedaim.data.annotations import label_studio
from fedaim.data.containers.archives import is_archive
from fedaim.data.containers.parquet_images import is_parquet
from fedaim.data.containers.stored import OnDisk, Stored
from fedaim.data.images.files import (
    has_image_suffix,
    is_image,
    is_utf8,
    list_files,
    may_be_image,
    without_suffix,
)
from fedaim.data.images.names import ImageNames, Match, fold_name, folder_above
from fedaim.data.images.packed import PackedImages, is_shard
from fedaim.data.images.several import JOIN, Segment, Several, apart_from_span, by_folder, listed_in, of_folder
from fedaim.data.split_names import split_in_file_name, split_named
from fedaim.errors import FedaimError

_MISSING = "is not in the images folder"


class ImageFolder:
    """A folder of images, an archive or Parquet file of them, or a folder of such files."""

    def __init__(self, root: Path, follow_links: bool = False) -> None:
        if not (root.is_dir() or is_archive(root) or is_parquet(root)):
            raise FedaimError(
                f"{root}: is not a folder, a zip or tar archive or a Parquet file. Set `images` to where they are."
            )
        self.root, self._follow_links = root.resolve(), follow_links
        self.packed = PackedImages()  # readers add the images that lie in the annotation files themselves
        files = list_files(root) if root.is_dir() else []
        self.images = [name for name in files if is_utf8(name) and is_image(root, name)]
        self.badly_named = [name for name in files if not is_utf8(name) and may_be_image(name)]
        self._files, self._shards = set(files), [root / name for name in files if is_shard(name)]
        self._folders = {fold_name(name.partition("/")[0]) for name in self.images if "/" in name}
        self._loose = self._names = ImageNames(self.images)
        self._has_all_packed = bool(self.images)
        self._real_folder = cache(lambda name: (self.root / name).resolve())
        self._of_split = cache(
            lambda split: frozenset(at for at, its in self._all_folders.items() if split == its != "")
        )
        self._holders: set[str] = set()  # folders whose files the annotations name by their numbers
        self.notes: dict[str, None] = {}

    def locate(self, written: str) -> str | None:
        """The image's name here, from a path, its tail, a bare stem or a COCO id."""
        return next(iter(self._find(written).images), None)

    def holds(self, image: str) -> bool:
        """Whether this is a name as `locate` gives them."""
        return image in self._files or image in self.packed.places or image in self.series

    def listed_in(self, written: str) -> list[str]:
        """The images of one sample."""
        if written in self._files or written in self.packed.places:
            return [written]
        return listed_in(apart_from_span(written)[0], self._has_one)

    def stored(self, image: str) -> Stored:
        """Where an image lies, or a folder's series or frames, or a list of those, or a part of a video."""
        video, span = apart_from_span(image)
        if span and image not in self._files:
            return Segment(self.root, image, parts=(self.stored(video),), span=span)
        if len(parts := self.listed_in(image) if JOIN in image else [image]) > 1:
            return Several(self.root, image, parts=tuple(map(self.stored, parts)))
        if image in self._files or image in self.packed.places or image not in self.series:
            return self.packed.places.get(image) or OnDisk(self.root / image)
        return of_folder(self.root, image, list(map(self.stored, self.series[image])))

    @cached_property
    def series(self) -> dict[str, list[str]]:
        """The folders that could be samples, each with its parts."""
        return by_folder(self.images or self.packed.places)

    def files_of(self, image: str) -> list[str]:
        if image not in self.series:
            return [image]
        return [file for part in self.series[image] for file in self.files_of(part)]

    @cached_property
    def _series_names(self) -> ImageNames:
        return ImageNames(self.series)

    def _folders_for(self, name: str) -> Match:
        """Those that a name may mean. "val2014" is not the image 2014, nor "batch2" the image 2."""
        match = self._series_names.find(name)
        if match.is_by_number:
            return Match([] if self._holders else [at for at in match.images if not _is_split(at)], is_by_number=True)
        return Match([at for at in match.images if at not in self._holders]) if name.isdecimal() else match

    def _holders_of(self, names: Iterable[str]) -> set[str]:
        """None, unless far more of the numbers among these names fit files than fit folders."""
        numbers = set(filter(str.isdecimal, names)) if self.series else set()
        if not (folders := sum(bool(self._series_names.find(number).images) for number in numbers)):
            return set()
        files = [images[0] for number in numbers if len(images := self._files_for(number).images) == 1]
        return {file.rpartition("/")[0] for file in files} if len(files) >= 2 * folders else set()

    def _files_for(self, name: str) -> Match:
        match = self._names.find(name)
        if not name.isdecimal():
            return match
        return match._replace(images=[image for image in match.images if image not in self._names.frames])

    def has(self, written: str) -> bool:
        """Whether the name fits any image, or several."""
        return all(map(self._has_one, self.listed_in(written)))

    def _has_one(self, written: str) -> bool:
        self._open_packed()
        try:
            return written in self.packed.places or bool(self._match(written).images)
        except FedaimError:
            return False

    def narrowed(self, written: str, source: Path, split: str, folder: str = "") -> str:
        """Of the files that fit a name, the one in the row's `folder`, under the annotation file's, or in its split's.

        Where names recur from folder to folder, a file that is missing there is not looked for in the others.
        """
        if folder and "/" not in written and fold_name(folder) in self._folder_tails:
            return f"{folder}/{written}"
        if written in self._files or not self._loose.recur:
            return written
        bare = apart_from_span(written)[0]
        match = self._loose.find(bare)
        if not match.images or match.dropped or any(fold_name(image) == fold_name(bare) for image in match.images):
            return written
        images, split = match.images, split or split_in_file_name(source.name)
        own = source.parent.relative_to(self.root).as_posix() if source.parent.is_relative_to(self.root) else ""
        if bare.isdecimal():  # it may mean a folder, and never another one's frame
            images = [image for image in images if image not in self._loose.frames or posixpath.dirname(image) == own]
            if not images or (own not in self.series and self._folders_for(bare).images):
                return written
        for folders in filter(None, (frozenset([own] if own in self._all_folders else []), self._of_split(split))):
            inside = [image for image in images if not folders.isdisjoint(map(str, PurePosixPath(image).parents))]
            if not inside and len(match.images) == 1 and self._loose.recurs_in(folders):
                return f"{min(folders)}/{written}"
            images = inside or images
        return images[0] + written.removeprefix(bare) if len(images) == 1 < len(match.images) else written

    @cached_property
    def _all_folders(self) -> dict[str, str]:
        """Each folder that has images in it or below it, with the split that its own name gives."""
        direct = {image.rpartition("/")[0] for image in self.images if "/" in image}
        folders = {folder for name in direct for folder in (PurePosixPath(name), *PurePosixPath(name).parents[:-1])}
        return {str(folder): split_named(folder.name) for folder in folders}

    @cached_property
    def _folder_tails(self) -> set[str]:
        paths = [fold_name(folder).split("/") for folder in self._all_folders]
        return {"/".join(parts[start:]) for parts in paths for start in range(len(parts))}

    def locate_all(self, files: Iterable[tuple[Path, Iterable[str]]]) -> tuple[dict[str, str], dict[str, str]]:
        """For the names that each file writes: their images, and why the others have none.

        Together, names can show what none shows alone: "kettles/1.png" and "ladders/1.png" are not both "1.png".
        """
        if self.packed.places:
            self._names = ImageNames([*self.images, *self.packed.named_by_people()])
        files = [(source, list(names)) for source, names in files]
        if any(name.isdecimal() for _, names in files for name in names):
            self._open_packed()
            self._holders = self._holders_of(name for _, names in files for name in names)
        matches: dict[str, Match] = {}
        rivals: dict[str, str] = {}  # dropped start of a path > a written path that speaks against dropping it
        for source, names in files:
            here = {}
            for written in dict.fromkeys(names):
                try:
                    here[written] = matches[written] = matches.get(written) or self._find(written)
                except FedaimError as error:
                    raise FedaimError(f"{source}: {error}") from None
            for written, match in here.items():
                if match.dropped and match.images[0] in here and not self._is_own_name(match.dropped):
                    if _is_absolute(written):
                        raise FedaimError(f"{source}: {self._leads_out(written)}")
                    rivals[match.dropped] = match.images[0]
        rivals = {**self._contradictions(matches), **rivals}
        found, missing, strays = {}, {}, self._strays(matches)
        for written, (images, dropped, _) in matches.items():
            if written in strays:
                missing[written] = f"{_MISSING} ({images[0]} is, but {strays[written]})"
            elif images and dropped and (other := self._namesake(written, images[0])):
                missing[written] = f"{_MISSING} ({images[0]} is, but {other} is another file)"
            elif images and dropped not in rivals:
                found[written] = images[0]
            else:
                clash = f" ({images[0]} is, but {rivals[dropped]} shows that folders matter)" if images else ""
                missing[written] = _MISSING + (clash or self._converted(written))
        for dropped in {match.dropped for match in matches.values() if match.dropped} - rivals.keys():
            if not self._is_own_name(dropped) and os.path.isdir(other := self.root.parent / dropped):  # noqa: PTH112
                self.notes[f"Paths that start with '{dropped}/' were looked up in {self.root}, not in {other}."] = None
        for written in islice((w for w in found if matches[w].is_by_number and _has_other_words(found[w])), 1):
            self.notes[
                f"{self.root}: a number is taken as the name that ends in it, so {written} is {found[written]}. "
                "If that is wrong, name the column of file names in `columns`."
            ] = None
        return found, missing

    def _strays(self, matches: Mapping[str, Match]) -> dict[str, str]:
        """The names that fit a file only because their own is missing, with what shows it."""
        fitted = {written: match.images[0] for written, match in matches.items() if match.images}
        loose = {w: at for w, image in fitted.items() if w != image and (at := folder_above(image, w))}
        if not loose:
            return {}
        samples = set(fitted.values())
        versions = self._names.folders_with_namesakes(image for w, image in fitted.items() if w not in loose)
        strays = {w: f"{at} holds another version of {versions[at]}" for w, at in loose.items() if at in versions}
        return strays | {w: f"it is a part of {at}" for w, at in loose.items() if w.isdecimal() and at in samples}

    def _namesake(self, written: str, image: str) -> Path | None:
        """The file that a path leads to from beside the images folder, unless it is the image or a copy."""
        other = self.root.parent / written
        with suppress(OSError, ValueError):
            if other.is_file() and not filecmp.cmp(other, self.root / image, False):
                return other
        return None

    def _converted(self, written: str) -> str:
        alike = self._names.find(without_suffix(written)).images if has_image_suffix(written) else []
        stem = without_suffix(posixpath.basename(written))
        is_one = len(alike) == 1 and without_suffix(posixpath.basename(alike[0])) == stem
        return f" ({alike[0]} is: write that suffix, or none)" if is_one else ""

    def _contradictions(self, matches: Mapping[str, Match]) -> dict[str, str]:
        starts = {match.dropped: written for written, match in matches.items() if match.dropped}
        own = next((written for start, written in starts.items() if self._is_own_name(start)), None)
        rivals = {}
        for start in starts:
            last = start.rpartition("/")[2]
            if not self._is_own_name(start) and (own or last in self._folders):
                rivals[start] = own or f"the folder {last}"
        claims: dict[str, dict[str, str]] = defaultdict(dict)
        for written, match in matches.items():
            if match.dropped and match.dropped not in rivals:
                claims[match.images[0]][match.dropped] = written
        for claim in claims.values():
            longest = max(claim, key=len)
            if others := [start for start in claim if not f"/{longest}".endswith(f"/{start}")]:
                rivals |= {**dict.fromkeys(others, claim[longest]), longest: claim[others[0]]}
        return rivals

    def _is_own_name(self, start: str) -> bool:
        return start.rpartition("/")[2] in (fold_name(self.root.name), fold_name(self.root.name).partition(".")[0])

    def _find(self, written: str) -> Match:
        if written in self.packed.places:
            return Match([written])
        self._open_packed()
        match = Match([written]) if written in self._loose else self._match(written)
        if len(match.images) > 1:
            raise FedaimError(
                f"the image '{written}' could be {match.images[0]} or {match.images[1]} in {self.root}. "
                "Write its whole path inside that folder."
            )
        if match.images and not self._follow_links and any(map(self._is_link_out, self.files_of(match.images[0]))):
            raise FedaimError(
                f"the image '{written}' is a link that leads out of {self.root}. "
                "If you trust the folder, set follow_links = true."
            )
        return match

    def _match(self, written: str) -> Match:
        for name, start in label_studio.upload_names(written):
            if images := self._names.find(name).images:
                return Match(images, start)
        name = label_studio.local_path(written) or written
        if re.match(r"[a-z][a-z0-9]+://", name):  # nothing is ever fetched
            ids = re.findall(r"(?i)[?&](?:\w+_)?id=(\w+)", name)  # these tell one image.jpg from the next
            name = "/".join([*ids, unquote(re.split("[?#]", name)[0].partition("://")[2])])
        name = posixpath.normpath(name.replace("\\", "/"))
        if name.startswith("/") and "\0" not in name:
            here = Path(os.path.realpath(posixpath.dirname(name))) / posixpath.basename(name)
            if here.is_relative_to(self.root):
                name = here.relative_to(self.root).as_posix()
            elif os.path.lexists(here):  # otherwise it is a path on another machine, and its end may fit
                raise FedaimError(self._leads_out(written))
        if name.split("/")[0] == "..":
            raise FedaimError(self._leads_out(written))
        match = self._files_for(name)
        is_own_stem = any(fold_name(without_suffix(image)) == fold_name(name) for image in match.images)
        if is_own_stem and name in self.series:
            return Match([name] if written.endswith("/") else [*match.images, f"{name}/"])
        if not (has_image_suffix(name) or is_own_stem):
            series = self._folders_for(name)
            if name in series.images or not match.images or (series.images and series.looseness < match.looseness):
                match = series
            elif series.images and series.looseness == match.looseness:
                match = (
                    match if match.images[0] in self.series[series.images[0]] else Match(match.images + series.images)
                )
        # A file of another kind is taken by its exact path, so that checking it can say what it is.
        return Match([name]) if name in self._files and (not match.images or match.dropped) else match

    def _open_packed(self) -> None:
        """Only now, since annotation files that hold their own images need no others."""
        if not self._has_all_packed:
            self._has_all_packed = True
            for file in self._shards if self.root.is_dir() else [self.root]:
                self.packed.add_all(file, with_own_name=self.root.is_dir())
            self._names = ImageNames(self.packed.named_by_people())

    def _is_link_out(self, image: str) -> bool:
        if image in self.packed.places:
            return False
        folder, _, name = image.rpartition("/")
        path = self._real_folder(folder) / name
        return not (path.resolve() if path.is_symlink() else path).is_relative_to(self.root)

    def _leads_out(self, written: str) -> str:
        return f"the image path '{written}' leads out of {self.root}. Write paths relative to that folder."


def _has_other_words(image: str) -> bool:
    """Beside its number. COCO's names are known to end in their ids."""
    stem = without_suffix(posixpath.basename(image))
    return not (stem.isdecimal() or stem.startswith("COCO_"))


def _is_split(folder: str) -> bool:
    return bool(split_named(folder.rpartition("/")[2]))


def _is_absolute(written: str) -> bool:
    return written.startswith("/") or PureWindowsPath(written).is_absolute()
