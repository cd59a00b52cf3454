"""Makes samples of the rows of annotation files."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any

from fedaim.data.annotations.cells import BadCell, as_id, as_names, as_text, as_texts
from fedaim.data.annotations.columns import Findings, Row, Schema, agreed_columns
from fedaim.data.annotations.conversations import without_placeholder
from fedaim.data.annotations.formats import rows_of
from fedaim.data.annotations.joins import Table, joined
from fedaim.data.annotations.json_formats import other_half
from fedaim.data.annotations.marks import DoubtfulSplits, is_flagged
from fedaim.data.annotations.meanings import as_meant, without_wrong_texts
from fedaim.data.annotations.patterns import expanded
from fedaim.data.images.files import printable
from fedaim.data.images.packed import PackedImages, is_shard
from fedaim.data.images.several import JOIN
from fedaim.data.limits import MAX_ROWS
from fedaim.data.reading import reading_of
from fedaim.data.samples import Sample, Skipped
from fedaim.data.skips import EMPTY_CELL, NO_IMAGE
from fedaim.data.split_names import split_in_file_name, split_in_path, split_named
from fedaim.errors import FedaimError
from fedaim.settings.base import Task
from fedaim.settings.data import Columns

Key = tuple[str, int | str]  # the part of the files in which an id is unique, and the id


class NoSamples(FedaimError):
    pass


@contextmanager
def without_cycle_collection() -> Iterator[None]:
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
    is_results: bool = False
    may_lack_columns: bool = False
    # From an image's name as written, its file, its split and its folder, to a name that fits one image only.
    narrow: Callable[[str, Path, str, str], str] | None = None
    skipped: list[Skipped] = field(default_factory=list)  # faulty; too many stop a run
    set_aside: list[Skipped] = field(default_factory=list)  # left out on purpose
    findings: Findings = field(default_factory=Findings)
    packed: PackedImages = field(default_factory=PackedImages)
    join_lines: bool | None = None

    def __post_init__(self) -> None:
        """Files come in two layouts. A task that asks no questions has that of captions, with a column of its own."""
        self.reading = reading_of(self.task)
        self.layout: Task = "vqa" if self.reading.asks else "captioning"
        if not self.reading.asks:
            self.columns = self.columns.model_copy(update={"caption": getattr(self.columns, self.reading.column)})

    @without_cycle_collection()
    def read(self, paths: Sequence[Path], splits_by_name: bool = False) -> list[Sample]:
        """Rows with one id, in one file or several, make one sample. Files' names may give their splits."""
        samples: dict[Key, Sample] = {}
        references: dict[Key, list[str]] = {}
        named_splits: dict[Key, str] = {}
        paths = self._with_other_halves(expanded(paths))
        splits = {path: split_in_file_name(path.name) if splits_by_name else "" for path in paths}
        for path, rows in self._tables(paths):
            file_split, doubtful = splits[path], DoubtfulSplits()
            file_part = file_split if all(splits.values()) else ""
            for place, fields in rows:
                try:
                    if (sample := self._usable(fields, len(samples), path, place)) is None:
                        continue
                    key = fields.get("part") or file_part, sample.id
                    if split := doubtful.split(fields) or fields.get("named_split") or file_split:
                        named_splits.setdefault(key, split)
                    if (known := samples.setdefault(key, sample)) is not sample:
                        samples[key] = _merge(known, sample)
                        if known.references:
                            references.setdefault(key, list(known.references)).extend(sample.references)
                except BadCell as error:
                    raise FedaimError(f"{path}, {place}: {error}.") from None
        if not samples:
            why = "".join(f" ({skip.item} {skip.reason})" for skip in (self.set_aside + self.skipped)[-1:])
            raise NoSamples(f"{paths[0]}: holds no {self.task} samples{why}. Check the file, `task` and `columns`.")
        for key, texts in references.items():
            samples[key] = replace(samples[key], references=tuple(texts))
        if named_splits and self.columns.split != "":
            self._apply_named_splits(samples, named_splits, paths[0] if splits_by_name else None)
        return self.reading.tidied(list(samples.values()))

    def _apply_named_splits(self, samples: dict[Key, Sample], named: dict[Key, str], source: Path | None) -> None:
        """A name says less than a split column does: people train on all of "val2014" on purpose."""
        splits = {sample.split or named.get(key, "") for key, sample in samples.items()}
        self.findings.splits |= splits
        if splits in ({"val"}, {"test"}) and source:
            note = f"{source}: calls itself {'validation' if 'val' in splits else 'test'} data, and is trained on."
            self.findings.notes[note] = None
        if len(splits) > 1:
            for key, split in named.items():
                if not samples[key].split:
                    samples[key] = replace(samples[key], split=split)

    def _tables(self, paths: Sequence[Path]) -> Iterator[tuple[Path, Iterable[Row]]]:
        """Shards and the official VQA files are large and need no joining, so they are never held whole."""
        are_halves = len(paths) == 2 and other_half(paths[0]) == paths[1]
        are_shards = all(is_shard(path.name) and any(map(str.isdigit, path.name)) for path in paths)
        if len(paths) == 1 or are_halves or are_shards:
            yield from ((path, as_meant(self.rows(path), self._schema(path))) for path in paths)
            return
        tables = []
        for path in paths:
            rows = list(without_wrong_texts(self.rows(path, is_one_of_several=True), self._schema(path)))
            tables.append(Table(path, path.name, rows, split_in_path(PurePath(*path.parts[-2:]))))
        for table in joined(tables, self._schema(paths[0])):
            yield table.path, as_meant(iter(table.rows), self._schema(table.path))

    def rows(self, path: Path, is_one_of_several: bool = False) -> Iterator[Row]:
        schema = replace(self._schema(path), is_one_of_several=is_one_of_several)
        for count, row in enumerate(rows_of(schema, self.encoding, self.packed)):
            if count >= MAX_ROWS:
                raise FedaimError(f"{path}: has over {MAX_ROWS:,} rows. Split it and list the parts.")
            yield row

    def _schema(self, path: Path) -> Schema:
        options = self.findings, self.reading, self.is_results, self.may_lack_columns
        return Schema(path, self.layout, self.columns, *options, join_lines=self.join_lines)

    def _with_other_halves(self, paths: Sequence[Path]) -> Sequence[Path]:
        if self.reading.asks and len(paths) == 1 and paths[0].suffix.lower() == ".json":
            return [paths[0], other] if (other := other_half(paths[0])) else paths
        return paths

    def _usable(self, fields: dict[str, Any], position: int, path: Path, place: str) -> Sample | None:
        """The row's sample, or None once it is recorded why there is none."""

        def where() -> str:
            return place if fields.get("is_file") else f"{printable(path.name)}, {place}"

        if "left_out" in fields or ("rejected" in fields and is_flagged(fields["rejected"])):
            self.set_aside.append(Skipped(where(), fields.get("left_out", "is flagged as rejected or precanned")))
            return None
        image = JOIN.join(as_names(self.packed.named(fields.get("image"), path)))
        sample = self._sample(fields, image, position)
        if sample is None and "if_no_image" in fields:
            self.set_aside.append(Skipped(where(), fields["if_no_image"]))
        elif sample is None:
            self.skipped.append(Skipped(where(), fields.get("no_image", NO_IMAGE)))
        elif self._lacks_text(sample, fields):
            self.skipped.append(Skipped(where(), fields.get("if_empty", EMPTY_CELL)))
        else:
            return self._narrowed(sample, path, fields)
        return None

    def _narrowed(self, sample: Sample, path: Path, fields: dict[str, Any]) -> Sample:
        """Before rows are merged: "1.png" in train.csv and "1.png" in test.csv may be two images."""
        parts, split, folder = sample.image.split(JOIN), sample.split or fields.get("named_split", ""), ""
        if isinstance(fields.get("folder"), str | int):
            folder = as_text(fields["folder"]).replace("\\", "/").rstrip("/")
        if folder and self.columns.folder:
            parts, folder = [f"{folder}/{part}" for part in parts], ""
        image = JOIN.join([self.narrow(part, path, split, folder) for part in parts] if self.narrow else parts)
        if folder and image.startswith(f"{folder}/") and image != sample.image:
            note = 'each image is looked for in its row\'s folder. If that is wrong, set columns = { folder = "" }.'
            self.findings.notes[f"{path}: {note}"] = None
        if image == sample.image:
            return sample
        return replace(sample, image=image, id=image if sample.id == sample.image else sample.id)

    def _sample(self, fields: dict[str, Any], image: str, position: int) -> Sample | None:
        image_id = as_id(fields.get("image_id"))
        written = as_text(fields.get("split"))
        if written and not split_named(written):
            raise BadCell(f"'{written}' is not a split. Write train, val or test, or set columns = {{ split = \"\" }}")
        split, columns, group = (
            written and split_named(written),
            fields.get("columns", {}),
            as_text(fields.get("group")),
        )
        if not self.reading.asks:
            if not image and image_id == "":
                return None
            key = image if image_id == "" else image_id
            captions = tuple(self.reading.references(fields["caption"]) if "caption" in fields else ())
            return Sample(key, image or str(image_id), captions, split=split, columns=columns, group=group)
        question_id = as_id(fields.get("question_id"))
        if not image and image_id == "" and (question_id == "" or "if_no_image" in fields or "no_image" in fields):
            return None
        answers, question = as_texts(fields.get("answer")), " ".join(as_text(fields.get("question")).split())
        return Sample(
            id=position if question_id == "" else question_id,
            image=image or str(image_id),
            references=tuple(answers),
            question=without_placeholder(question),
            answer_type=as_text(fields.get("answer_type")).lower(),
            split=split,
            columns=columns,
            group=group,
        )

    def _lacks_text(self, sample: Sample, fields: dict[str, Any]) -> bool:
        """An empty cell spoils a row. A missing column does not, nor does a test row without references."""
        if "question" in fields and not sample.question:
            return True
        is_blank = ("caption" in fields or "answer" in fields) and not sample.references
        return is_blank and "test" not in (sample.split, fields.get("named_split")) and "listing" not in fields


def _merge(known: Sample, new: Sample) -> Sample:
    columns = agreed_columns(known.columns, new.columns)
    has_more = new.question or new.answer_type or new.split or new.group or columns is not known.columns
    if known.references and new.image == known.image and not has_more:  # as with an image's third caption
        return known
    is_bare_id = new.image.isdigit() and known.image and not known.image.isdigit()  # it agrees with any name
    image = known.image if is_bare_id else new.image
    for name, first, second in (
        ("image", known.image, image),
        ("question", known.question, new.question),
        ("split", known.split, new.split),
        ("group", known.group, new.group),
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
        columns=columns,
        group=known.group or new.group,
    )
