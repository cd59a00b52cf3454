"""Looks through a site's folder for images and annotation files, for `fedaim init`."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path, PurePosixPath
from statistics import median

from fedaim.data.annotations.collection import METADATA_FILES, SIDECAR_SUFFIXES, is_table, reports_of_folders
from fedaim.data.annotations.json_formats import other_half
from fedaim.data.annotations.name_lists import read_name_lists
from fedaim.data.annotations.readers import NoSamples, Reader
from fedaim.data.images.files import NOT_UTF8, is_image, is_utf8, list_files, printable, without_suffix
from fedaim.data.images.folder import ImageFolder
from fedaim.data.images.packed import is_shard, may_hold_base64
from fedaim.data.samples import Sample, examples
from fedaim.data.split_names import split_in_path, split_named
from fedaim.errors import FedaimError
from fedaim.machine.terminal import log
from fedaim.settings.base import SPLITS, Task
from fedaim.settings.catalog import TASKS

_MOST_NAMED = 20  # of the files that are left out; some data sets have a table for each image
_MOST_JOINED = 5  # tables, of which every choice is tried


@dataclass
class FoundClient:
    task: Task
    images: Path
    files: dict[str, list[Path]] = field(default_factory=dict)  # by setting: annotations, train, val or test
    others: list[Path] = field(default_factory=list)  # would do as well, and are not used

    @property
    def can_train(self) -> bool:
        return bool(self.files.keys() & {"train", "annotations"})


@dataclass
class _File:
    path: Path
    role: str
    task: Task
    images: list[tuple[str, str]]  # those that it names and does not hold, each with its split if it gives one
    has_references: bool
    holds_images: bool
    joined_with: list[Path]
    notes: list[str]

    def is_in(self, whole: ImageFolder) -> bool:
        return self.holds_images or any(whole.has(image) for image, _ in self.images[:100])


def discover(folder: Path) -> list[FoundClient]:
    """One client for each task that the folder has annotations for."""
    if not is_utf8(str(folder)):
        raise FedaimError(f"{printable(str(folder))}: {NOT_UTF8}.")
    names = list_files(folder)
    for name in names:
        if not is_utf8(name):
            log.warning("Left out %s: it %s.", printable(str(folder / name)), NOT_UTF8)
    names = list(filter(is_utf8, names))
    images = [name for name in names if is_image(folder, name)]
    if not images and not any(is_shard(name) or _holds_base64(folder / name) for name in names):
        raise FedaimError(f"{folder}: holds no images. Name a folder with images and annotation files in it.")
    stems = {*images, *map(without_suffix, images)}
    rest = [name for name in names if name not in stems and name.rpartition("/")[2].lower() not in METADATA_FILES]
    rest = [n for n in rest if not (n.lower().endswith(SIDECAR_SUFFIXES) and n.rpartition(".")[0] in stems)]
    reports = {name for texts in reports_of_folders(rest, images).values() for name in texts}
    rest = [name for name in rest if name not in reports]
    if unknown := [name for name in rest if not (is_table(name) or is_shard(name))]:
        log.warning(
            "Left out %d files that are neither images nor annotations: %s", len(unknown), examples(unknown, 10)
        )
    rest = [name for name in rest if is_table(name) or is_shard(name)]
    texts = _folder_of_texts(rest, images)
    files, lists, unread = _read_all(
        folder, [name for name in rest if not (texts and name.startswith(texts))] + [texts] * bool(texts)
    )
    whole, clients = ImageFolder(folder, follow_links=True), []
    files = _with_joined_tables(folder, files, unread, whole)
    for task in sorted({file.task for file in files}):
        client = _client(folder, [file for file in files if file.task == task], lists, whole)
        if _with_images(client, whole, folder, images, files):
            clients.append(client)
    clients = [client for client in clients if client.can_train] or clients
    chosen = {path for client in clients for paths in client.files.values() for path in paths}
    used = {path for client in clients for paths in (*client.files.values(), client.others) for path in paths}
    used |= {client.images for client in clients} | {stored.path for stored in whole.packed.places.values() if clients}
    for path in [*(file.path for file in files), *(path for paths in lists.values() for path in paths)]:
        unread[path] = f"{path}: nothing here to train on goes with it."
    _say_guesses(note for file in files if file.path in chosen for note in file.notes)
    _say_left_out([reason for path, reason in unread.items() if path not in used])
    return clients or [_by_itself(folder, any(unread))]


def _holds_base64(path: Path) -> bool:
    with suppress(OSError):
        if is_table(path.name) and path.is_file():
            with path.open(errors="replace") as file:
                return may_hold_base64(file.read(1_000_000))
    return False


def _folder_of_texts(names: list[str], images: list[str]) -> str:
    """The folder, such as "captions/", that has a file for most images under the image's own name. Else ""."""
    stems = {
        stem
        for image in images
        for stem in (without_suffix(posixpath.basename(image)), PurePosixPath(image).parent.name)
    }
    studies = {posixpath.dirname(image) for image in images}
    if len(xml := [name for name in names if name.lower().endswith(".xml")]) > 2:  # each names its own images
        return f"{os.path.commonpath(xml)}/"
    texts = [name for name in names if "/" in name and name.lower().endswith(SIDECAR_SUFFIXES)]
    folders = Counter(
        name.partition("/")[0] + "/" for name in texts if without_suffix(PurePosixPath(name).stem) in stems
    )
    free = (
        name
        for name, count in folders.most_common()
        if count > max(2, (len(studies) if len(studies) > 2 else len(images)) / 2)
    )
    return next((name for name in free if not any(image.startswith(name) for image in images)), "")


def _say_guesses(notes: Iterable[str]) -> None:
    for note in notes:
        log.warning("%s", note)


def _say_left_out(reasons: list[str]) -> None:
    for reason in reasons[:_MOST_NAMED]:
        log.warning("Left out %s", reason)
    if len(reasons) > _MOST_NAMED:
        log.warning("Left out %d more files, up to %s", len(reasons) - _MOST_NAMED, reasons[-1])


def _by_itself(folder: Path, has_unread_files: bool) -> FoundClient:
    """A folder whose images have their metadata or texts beside them."""
    try:
        task, samples, reader = _read(folder)
    except NoSamples:
        fix = "See above for why each file was left out" if has_unread_files else "Add a table such as 'image,caption'"
        raise FedaimError(f"{folder}: has no captions or questions that could be read for its images. {fix}.") from None
    role = _own_split(samples, reader)
    _say_guesses(reader.findings.notes)
    return FoundClient(task, folder, {role: [folder]} if role in ("val", "test") else {})


def _own_split(samples: list[Sample], reader: Reader) -> str:
    """The one split that a file gives all its samples, if it does."""
    marks = {sample.split for sample in samples}
    marks = reader.findings.splits if marks == {""} else marks
    return next(iter(marks)) if len(marks) == 1 else ""


def _read_all(folder: Path, names: list[str]) -> tuple[list[_File], dict[str, list[Path]], dict[Path, str]]:
    """The annotation files, the lists of image names for each split, and why the other files are neither."""
    files, lists, unread = [], defaultdict(list), {}
    for name in names:
        path, split = folder / name, split_in_path(Path(name))
        try:
            listed = read_name_lists(path, "utf-8") or {}
            if splits := list(filter(None, (key or split for key in listed))):
                for key in splits:
                    lists[key].append(path)
            elif not ("annotations" in path.name.lower() and other_half(path)):
                files.append(_file([path], split))
        except FedaimError as error:
            unread[path] = str(error)
    return files, lists, unread


def _file(paths: list[Path], split: str) -> _File:
    task, samples, reader = _read(*paths)
    if len(paths) > 1 and reader.findings.joined != set(paths):
        raise FedaimError(f"{paths[0]}: shares no key with the others.")
    own = _own_split(samples, reader)
    role = split or (own if own in ("val", "test") else "annotations")
    images = list(dict.fromkeys((s.image, s.split) for s in samples if s.image not in reader.packed.places))
    has_references = any(sample.references for sample in samples)
    return _File(paths[0], role, task, images, has_references, not images, paths[1:], list(reader.findings.notes))


def _with_joined_tables(folder: Path, files: list[_File], unread: dict[Path, str], whole: ImageFolder) -> list[_File]:
    """Tables of one split that are of no use alone may be parts of one."""
    useless = defaultdict(list)
    for path in sorted([*unread, *(file.path for file in files if not (file.has_references and file.is_in(whole)))]):
        useless[split_in_path(path.relative_to(folder))].append(path)
    for split, paths in useless.items():
        sizes = range(len(paths), 1, -1) if len(paths) <= _MOST_JOINED else ()
        for parts in (parts for size in sizes for parts in combinations(paths, size)):
            with suppress(FedaimError):
                if (joined := _file(list(parts), split)).has_references and joined.is_in(whole):
                    files = [joined, *(file for file in files if file.path not in parts)]
                    break
    return files


def _read(*paths: Path) -> tuple[Task, list[Sample], Reader]:
    """The task that the annotations are for, and their samples."""
    reader, asked = Reader("vqa"), []
    with suppress(FedaimError):
        asked = [sample for sample in reader.read(paths) if sample.question]
    if asked and _are_questions(asked):
        return "vqa", asked, reader
    failure = FedaimError(f"{paths[0]}: holds neither captions, questions nor labels.")
    for task in (task for task in TASKS if task != "vqa"):
        other = Reader(task)
        try:
            samples = other.read(paths)
        except FedaimError as error:
            failure, samples = error if task == "captioning" else failure, []
        if any(sample.references for sample in samples):
            return task, samples, other
        if asked:
            return "vqa", asked, reader
    raise failure


def _are_questions(samples: list[Sample]) -> bool:
    """A column `text` may hold questions or captions, and a chat may only ever ask for a description."""
    if 2 * sum(sample.question.endswith(("?", "？")) for sample in samples) > len(samples):
        return True
    lengths = [len(sample.references[0].split()) for sample in samples if sample.references]
    return bool(lengths) and median(lengths) <= 4 and len({sample.question for sample in samples}) < len(samples)


def _client(folder: Path, files: list[_File], lists: dict[str, list[Path]], whole: ImageFolder) -> FoundClient:
    def worth(file: _File) -> tuple[bool, bool, bool, int]:
        """Its images are here, it has answers, it is named like the training file, and it has the most images."""
        trained_on = client.files.get("train") or client.files.get("annotations") or [Path()]
        return file.is_in(whole), file.has_references, _family(file.path) == _family(trained_on[0]), len(file.images)

    client = FoundClient(files[0].task, folder)
    for role in ("annotations", *SPLITS):
        fitting = sorted((file for file in files if file.role == role), key=worth, reverse=True)
        if fitting:
            first = fitting[0]
            parts = [file for file in fitting if _shard_pattern(file.path) == _shard_pattern(first.path)]
            client.files[role] = [file.path for file in (parts if first.holds_images else [first])]
            client.files[role] += first.joined_with
            client.others += [file.path for file in fitting if file.path not in client.files[role]]
            if role != "test" and not first.has_references:
                log.warning("%s: has questions but no answers, and training needs both.", first.path)
    if "train" in client.files:
        client.others += client.files.pop("annotations", [])
    if "annotations" in client.files:
        for split, paths in lists.items():
            client.files.setdefault(split, paths[:1])
            client.others += [path for path in paths if path not in client.files[split]]
    return client


def _family(path: Path) -> list[str]:
    return [word for word in re.findall(r"[a-z]+", path.name.lower()) if not split_named(word)]


def _shard_pattern(path: Path) -> tuple[Path, str]:
    """Shards of one set differ in their numbers, and perhaps in a hash."""
    return path.parent, re.sub(r"[0-9a-f]{8,}|\d+", "", path.name)


def _with_images(
    client: FoundClient, whole: ImageFolder, folder: Path, images: list[str], files: list[_File]
) -> FoundClient | None:
    """Sets `images` to the narrowest place that has what the files name. None if no place has any of it."""
    chosen = {path for paths in client.files.values() for path in paths}
    named = [
        (
            file.path,
            [whole.narrowed(one, file.path, split) for image, split in file.images for one in whole.listed_in(image)],
        )
        for file in files
        if file.path in chosen and file.images
    ]
    if not named:
        return client
    parents = Counter(posixpath.dirname(image) for image in images)
    if parents:
        places = [folder / parents.most_common(1)[0][0], folder / os.path.commonpath(list(parents)), folder]
    else:
        places = [*[folder / name for name in list_files(folder) if is_shard(name)][:3], folder]
    counts = {}
    for place in dict.fromkeys(places):
        with suppress(FedaimError):
            source = ImageFolder(place, follow_links=True)
            found = source.locate_all(named)[0]
            counts[place] = len(found), not source.notes
    if counts and not max(counts.values())[0]:
        return None
    client.images = max(counts, key=counts.__getitem__, default=folder)  # `data check` will say what is wrong
    if counts and folder not in counts:
        log.warning("%s: some names fit images in several folders. Check that %s is meant.", folder, client.images)
    return client
