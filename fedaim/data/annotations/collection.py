"""Rows from a folder or an archive: its metadata files, a text beside each image, or the tables and shards in it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from fedaim.data.annotations.columns import Row, Schema
from fedaim.data.annotations.records import Records
from fedaim.data.annotations.text_files import check_size, parse_json, read_text
from fedaim.data.annotations.wrapped import are_reports
from fedaim.data.annotations.xml_records import records_in
from fedaim.data.containers.archives import InTar, archive_files
from fedaim.data.containers.stored import OnDisk, Stored
from fedaim.data.images.files import (
    NOT_UTF8,
    is_image,
    is_utf8,
    list_files,
    may_be_image,
    printable,
    without_suffix,
)
from fedaim.data.images.packed import PackedImages, is_shard
from fedaim.data.images.several import by_folder
from fedaim.data.skips import NO_TEXT
from fedaim.data.split_names import split_in_folders, split_in_path, split_named
from fedaim.errors import FedaimError

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
SIDECAR_SUFFIXES = (".txt", ".caption", ".captions", ".json")
_TABLE = re.compile(r"\.(json|jsonl|ndjson|csv|tsv|txt|token|parquet|xlsx|xml)(\.(gz|bz2|xz))?$")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict|state)\b")
_REPORT_NAMES = ("report", "findings", "caption")
_STUDY_NAME = re.compile(r"(s|study)[ _-]?\d+", re.IGNORECASE)
_PATIENT_FOLDER = re.compile(r"(p|patient|sub|subject)[ _-]?\d+", re.IGNORECASE)


def reports_of_folders(files: Iterable[str], images: Iterable[str]) -> dict[str, list[str]]:
    """The texts of each folder that is a study: beside it under its name, or inside it."""
    texts = defaultdict(list)
    for name in files:
        if name.lower().endswith(SIDECAR_SUFFIXES):
            texts[name.rpartition(".")[0].lower()].append(name)
    found = {}
    for folder in by_folder(images):
        own = folder.rpartition("/")[2]
        stems = (folder, *(f"{folder}/{name}" for name in (own, *_REPORT_NAMES)))
        if not split_named(own) and (names := next(filter(None, (texts.get(s.lower()) for s in stems)), None)):
            found[folder] = names
    return found if len(found) > 1 else {}  # one alone is rather a table, such as images.json


def is_table(name: str) -> bool:
    name = name.rpartition("/")[2].lower()
    return bool(_TABLE.search(name)) and not _ABOUT_THE_DATA.match(name)


class Collection:
    def __init__(
        self, schema: Schema, encoding: str, packed: PackedImages, read_file: Callable[[Path], Iterator[Row]]
    ) -> None:
        self._schema, self._root, self._encoding, self._read_file = schema, schema.path, encoding, read_file
        self._members = {} if self._root.is_dir() else archive_files(self._root)
        files = list_files(self._root) if self._root.is_dir() else list(self._members)
        self._badly_named = [name for name in files if not is_utf8(name)]
        self._files = [name for name in files if is_utf8(name)]
        self._text_size = 0
        if self._members:
            self._images = list(filter(may_be_image, self._files))
            packed.add_all(self._root)
        else:
            self._images = [name for name in self._files if is_image(self._root, name)]
        self._prefix = packed.prefix(self._root) if self._members else ""

    def rows(self) -> Iterator[Row]:
        for name in self._badly_named:
            yield printable(name), {"left_out": NOT_UTF8, "is_file": True}
        if metadata := [name for name in self._files if name.rpartition("/")[2].lower() in METADATA_FILES]:
            yield from self._metadata_rows(sorted(metadata, key=lambda name: name.split("/")))
        elif sidecars := self._sidecars():
            yield from self._sidecar_rows(sidecars, self._images)
        elif studies := reports_of_folders(self._files, self._images):
            folders = dict.fromkeys(image.rpartition("/")[0] or image for image in self._images)
            above = {folder: folder.rpartition("/")[0] for folder in folders if folder not in studies}
            folders = dict.fromkeys(above[at] if above.get(at) in studies else at for at in folders)
            yield from self._sidecar_rows(studies, list(folders), are_studies=True)
        elif self._holds_only_texts():
            yield from self._text_rows()
        else:
            yield from self._table_rows()

    def _folder_split(self, name: str) -> str:
        return split_in_folders(PurePosixPath(name).parent)

    def _metadata_rows(self, names: list[str]) -> Iterator[Row]:
        """A Hugging Face imagefolder."""
        for name in names:
            inside, split = PurePosixPath(self._prefix + name).parent, self._folder_split(name)
            for place, fields in self._read_file(self._root / name):
                image = fields.get("image")
                if isinstance(image, str | list) and image:
                    paths = [str(inside / one.strip()) if isinstance(one, str) else one for one in _listed(image)]
                    fields["image"] = paths
                yield f"{name}, {place}", {"named_split": split, "part": split, **fields}

    def _sidecars(self) -> dict[str, list[str]]:
        """The files beside each image that has some, by preference."""
        by_key: dict[object, list[str]] = defaultdict(list)
        for suffix in SIDECAR_SUFFIXES if self._schema.task == "captioning" else [".json"]:
            for name in self._files:
                if name.lower().endswith(suffix):
                    by_key[name[: -len(suffix)]].append(name)
                    by_key[self._shard_key(name)].append(name)
        by_key.pop(None, None)
        found = {
            i: by_key.get(i) or by_key.get(without_suffix(i)) or by_key.get(self._shard_key(i)) for i in self._images
        }
        return {image: names for image, names in found.items() if names}

    def _shard_key(self, name: str) -> tuple[str, str] | None:
        """In a WebDataset, the files of one sample agree up to the first dot."""
        folder, _, last = name.rpartition("/")
        return (folder, last.partition(".")[0]) if isinstance(self._members.get(name), InTar) else None

    def _sidecar_rows(
        self, sidecars: dict[str, list[str]], samples: Sequence[str], are_studies: bool = False
    ) -> Iterator[Row]:
        chosen = {}
        for image, names in sidecars.items():
            is_json = [name.lower().endswith(".json") for name in names]
            chosen[image] = [names[is_json.index(kind)] for kind in (True, False) if kind in is_json]
        used = {name for names in chosen.values() for name in names}
        texts = {name: self._text(name) for name in self._files if name in used}  # in stored order
        records, captions = Records(self._schema), self._captions(texts, are_studies)
        for image in samples:
            rows: list[dict[str, Any]] = [{"caption" if self._schema.task == "captioning" else "question": None}]
            for name in chosen.get(image, ()):
                if name.lower().endswith(".json"):
                    document = parse_json(texts[name], self._root / name)
                    found = [fields for record in _listed(document) for fields in records.fields(name, record)]
                    rows = [{**rows[0], **fields} for fields in found] or rows
                else:
                    rows = [{**rows[0], "caption": captions[name]}]
            split = self._folder_split(image)
            for fields in rows:
                fields.pop("image_id", None)
                if are_studies and (patient := self._patient(image)):
                    fields.setdefault("group", patient)
                yield image, {**fields, "image": self._prefix + image, "named_split": split, "if_empty": NO_TEXT}
        beside, images = {name for names in sidecars.values() for name in names}, set(self._images)
        for name in self._files:
            if name not in used and name not in images:
                reason = "is a second text for its image" if name in beside else "is neither an image nor beside one"
                yield name, {"left_out": reason, "is_file": True}

    def _captions(self, files: dict[str, str], are_studies: bool = False) -> dict[str, list[str]]:
        """Each text file holds one a line, unless they are reports."""
        schema, texts = self._schema, {name: text for name, text in files.items() if not name.lower().endswith(".json")}
        is_joined = schema.join_lines
        if is_joined is None:
            is_joined = are_studies or are_reports(texts.values())
            if is_joined and any("\n" in text.strip() for text in texts.values()):
                schema.note(
                    "its text files look like reports with wrapped lines, so each is one caption. For a caption a "
                    "line, set join_lines = false."
                )
        return {name: [text] if is_joined else text.splitlines() for name, text in texts.items()}

    def _patient(self, study: str) -> str:
        """From a path such as p10001/s50001."""
        above = PurePosixPath(study).parent
        if "group" in self._schema.given or not _PATIENT_FOLDER.fullmatch(above.name):
            return ""
        self._schema.note(
            "the folder above each study is taken as its patient, who is kept in one split. If it is not, set "
            'columns = { group = "" }.'
        )
        return str(above)

    def _study(self, path: str) -> dict[str, Any]:
        """What the path of a report, such as p10001/s50001, gives to join it with a table of images."""
        if not _STUDY_NAME.fullmatch(own := path.rpartition("/")[2]):
            return {}
        patient = self._patient(path)
        return {"key": own, "headers": {"key": "study"}} | ({"group": patient} if patient else {})

    def _holds_only_texts(self) -> bool:
        """As a folder `captions` does, beside a folder `images`."""
        if any(name.lower().endswith(".xml") for name in self._files) and not any(map(is_shard, self._files)):
            return True
        texts = [name for name in self._files if name.lower().endswith(SIDECAR_SUFFIXES)]
        are_splits = any(split_named(PurePosixPath(name).stem) for name in texts)
        has_others = self._members or self._images or any(map(is_shard, self._files))
        return bool(texts) and not (has_others or are_splits)

    def _text_rows(self) -> Iterator[Row]:
        """Each file is about the image of its own name, unless it names another."""
        records, images = Records(self._schema), set(self._images)
        names = (name for name in self._files if name.lower().endswith((*SIDECAR_SUFFIXES, ".xml")))
        texts = {name: self._text(name) for name in names if not _ABOUT_THE_DATA.match(name.lower())}
        captions = self._captions({name: text for name, text in texts.items() if not name.lower().endswith(".xml")})
        for name in (name for name in self._files if name not in images):
            about = {"image": name.rpartition(".")[0], "named_split": self._folder_split(name), "if_empty": NO_TEXT}
            about |= self._study(name.rpartition(".")[0])
            if name not in texts:
                yield name, {"left_out": "is not a text about an image", "is_file": True}
            elif name not in captions:
                parse = parse_json if name.lower().endswith(".json") else records_in
                for record in _listed(parse(texts[name], self._root / name)):
                    yield from ((name, {**about, **fields}) for fields in records.fields(name, record))
            elif self._schema.task == "captioning":
                yield name, {**about, "caption": captions[name]}

    def _text(self, name: str) -> str:
        stored: Stored = self._members.get(name) or OnDisk(self._root / name)
        text = read_text(stored, self._encoding)
        self._text_size += len(text)
        check_size(self._root, self._text_size)
        return text

    def _table_rows(self) -> Iterator[Row]:
        """The shards in a folder that has no images of its own, or the tables in an archive."""
        if self._members:
            names = [name for name in self._files if is_table(name)]
            if len(names) > 1 and not all(split_in_path(PurePosixPath(name)) for name in names):
                raise FedaimError(
                    f'{self._root}: holds several annotation files. Name one, as in "{self._root.name}/{names[0]}".'
                )
        else:
            names = [] if self._images else [name for name in self._files if is_shard(name)]
            archives = {name.removesuffix(".tar") for name in names if name.endswith(".tar")}
            # img2dataset writes a table of addresses beside each archive.
            names = [name for name in names if name.removesuffix(".parquet") not in archives]
        for name in names:
            split = split_in_path(PurePosixPath(name))
            for place, fields in self._read_file(self._root / name):
                named = fields.get("named_split") or split
                yield f"{name}, {place}", {"part": split, **fields, "named_split": named}
        read = {*names, *self._images}
        for name in self._files if names else ():
            if name not in read and not _ABOUT_THE_DATA.match(name.rpartition("/")[2].lower()):
                yield name, {"left_out": "is not read as a shard, a table or an image", "is_file": True}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
