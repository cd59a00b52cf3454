"""Reads annotation files of any supported format, told apart by content, into samples."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedaim.data import tables
from fedaim.data.cells import BadCell, as_id, as_text, as_texts
from fedaim.data.columns import Row, Schema, fold
from fedaim.data.image_folder import list_images
from fedaim.data.json_formats import is_json, json_rows, other_half
from fedaim.data.limits import MAX_ROWS
from fedaim.data.samples import Sample, Skipped
from fedaim.data.text_files import read_bytes, read_text
from fedaim.errors import FedaimError
from fedaim.settings.base import Task
from fedaim.settings.data import Columns

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Reading makes millions of objects and no cycles; the collector would scan them again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@dataclass
class Reader:
    """Reads the files of one site, and keeps count of what it had to leave out."""

    task: Task
    columns: Columns = field(default_factory=Columns)
    encoding: str = "utf-8"
    skipped: list[Skipped] = field(default_factory=list)

    @_without_cycle_collection()
    def read(self, paths: Sequence[Path]) -> list[Sample]:
        """Rows with one id, in one file or several, make one sample."""
        samples: dict[int | str, Sample] = {}
        references: dict[int | str, list[str]] = {}
        for path in self._with_other_halves(paths):
            for place, fields in self.rows(path):
                try:
                    sample = self._sample(fields, position=len(samples))
                    if sample is None:
                        self.skipped.append(Skipped(f"{path.name}, {place}", "names no image"))
                    elif self._lacks_text(sample, fields):
                        self.skipped.append(Skipped(f"{path.name}, {place}", "has an empty cell"))
                    elif (known := samples.setdefault(sample.id, sample)) is not sample:
                        samples[sample.id] = _merge(known, sample)
                        if known.references:
                            references.setdefault(sample.id, list(known.references)).extend(sample.references)
                except BadCell as error:
                    raise FedaimError(f"{path}, {place}: {error}.") from None
        if not samples:
            why = "".join(f" ({skip.item} {skip.reason})" for skip in self.skipped[-1:])
            raise FedaimError(f"{paths[0]}: holds no {self.task} samples{why}. Check the file and `task`.")
        for key, texts in references.items():
            samples[key] = replace(samples[key], references=tuple(texts))
        return list(samples.values())

    def rows(self, path: Path) -> Iterator[Row]:
        for count, row in enumerate(self._folder_rows(path) if path.is_dir() else self._file_rows(path)):
            if count >= MAX_ROWS:
                raise FedaimError(f"{path}: has over {MAX_ROWS:,} rows. Split it and list the parts.")
            yield row

    def _file_rows(self, path: Path) -> Iterator[Row]:
        schema, magic = Schema(path, self.task, self.columns), read_bytes(path, 4)
        if magic == b"PAR1":
            return tables.parquet_rows(schema)
        if magic == b"PK\x03\x04":
            return tables.xlsx_rows(schema)
        if magic == b"\xd0\xcf\x11\xe0":
            raise FedaimError(f"{path}: is an old or password-protected Excel file. Save it as xlsx or CSV.")
        text = read_text(path, self.encoding)
        return json_rows(text, schema) if is_json(text) else tables.text_rows(text, schema)

    def _folder_rows(self, folder: Path) -> Iterator[Row]:
        """A Hugging Face imagefolder, or else a .txt beside each image."""
        metadata = sorted(path for path in folder.rglob("*") if path.name.lower() in METADATA_FILES)
        for path in metadata:
            inside = path.parent.relative_to(folder)
            for place, fields in self._file_rows(path):
                if isinstance(fields.get("image"), str):
                    fields["image"] = (inside / fields["image"].strip()).as_posix()
                yield f"{path.relative_to(folder)}, {place}", {"split": _folder_split(inside), **fields}
        if metadata or self.task != "captioning":
            return
        notes = {str(path.with_suffix("")): path for path in folder.rglob("*.[tT][xX][tT]")}
        for image in list_images(folder) if notes else ():
            note = notes.get(str(folder / image)) or notes.get(str((folder / image).with_suffix("")))
            captions = read_text(note, self.encoding).splitlines() if note else []
            yield image, {"image": image, "caption": captions, "split": _folder_split(Path(image).parent)}

    def _with_other_halves(self, paths: Sequence[Path]) -> Sequence[Path]:
        if self.task == "vqa" and len(paths) == 1 and paths[0].suffix.lower() == ".json":
            return [paths[0], other] if (other := other_half(paths[0])) else paths
        return paths

    def _sample(self, fields: dict[str, Any], position: int) -> Sample | None:
        image = as_text(fields.get("image")).replace("\\", "/")
        image_id = as_id(fields.get("image_id"))
        split = as_text(fields.get("split"))
        if split and fold(split) not in SPLIT_NAMES:
            raise BadCell(f"'{split}' is not a split. Write train, val or test")
        split = split and SPLIT_NAMES[fold(split)]
        if self.task == "captioning":
            if not image and image_id == "":
                return None
            captions = tuple(as_texts(fields.get("caption")))
            key = image if image_id == "" else image_id
            return Sample(key, image or str(image_id), captions, split=split, columns=fields.get("columns", {}))
        question_id = as_id(fields.get("question_id"))
        if not image and image_id == "" and question_id == "":
            return None
        return Sample(
            id=position if question_id == "" else question_id,
            image=image or str(image_id),
            references=tuple(as_texts(fields.get("answer"))),
            question=" ".join(as_text(fields.get("question")).split()),
            answer_type=as_text(fields.get("answer_type")).lower(),
            split=split,
            columns=fields.get("columns", {}),
        )

    def _lacks_text(self, sample: Sample, fields: dict[str, Any]) -> bool:
        """An empty cell spoils a row. A missing column does not, nor does a test row without references."""
        if "question" in fields and not sample.question:
            return True
        is_blank = ("caption" in fields or "answer" in fields) and not sample.references
        return is_blank and sample.split != "test" and "listing" not in fields


def _merge(known: Sample, new: Sample) -> Sample:
    image = known.image if known.image and new.image.isdigit() else new.image  # a bare id agrees with any name
    for name, first, second in (
        ("image", known.image, image),
        ("question", known.question, new.question),
        ("split", known.split, new.split),
    ):
        if first and second and first != second:
            raise BadCell(f"gives {new.id!r} the {name} '{second}', but it had '{first}'. Correct one")
    return Sample(
        known.id,
        known.image or image,
        known.references or new.references,
        known.question or new.question,
        known.answer_type or new.answer_type,
        known.split or new.split,
        columns={**known.columns, **{k: v if known.columns.get(k, v) == v else "" for k, v in new.columns.items()}},
    )


def _folder_split(folder: Path) -> str:
    return next((part for part in folder.parts if fold(part) in SPLIT_NAMES), "")
