"""Works out which header or JSON key holds what."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedaim.data.limits import MAX_COLUMNS
from fedaim.errors import FedaimError
from fedaim.settings.base import Task
from fedaim.settings.data import Columns

# A place in a file, such as "line 7", and the values there by field.
Row = tuple[str, dict[str, Any]]

# By preference, compared without case, spaces or punctuation.
USUAL_HEADERS = {
    field: headers.split()
    for field, headers in {
        "image": "filename imagename imagepath imagefile image img imgpath imgname filepath file photo path",
        "image_id": "imageid imgid cocoid",
        "caption": "captions caption sentences sentence comment text description raw",
        "question": "question questiontext",
        "question_id": "questionid qid",
        "answer": "answers answer multiplechoiceanswer label",
        "answer_type": "answertype",
        "split": "split",
    }.items()
}
# These may fill several columns: caption_1, caption_2 and so on.
REPEATABLE = ("caption", "answer")
TASK_FIELDS: dict[Task, tuple[str, ...]] = {
    "captioning": ("image", "image_id", "caption", "split"),
    "vqa": ("image", "image_id", "question", "question_id", "answer", "answer_type", "split"),
}


def fold(header: object) -> str:
    return re.sub(r"[\W_]+", "", str(header).casefold())


@dataclass(frozen=True)
class Schema:
    """The fields to look for in one file."""

    path: Path
    task: Task
    columns: Columns

    def match(self, headers: Sequence[object]) -> dict[str, list[int]]:
        """The positions in `headers` of each field that is there."""
        folded = [fold(header) for header in headers[:MAX_COLUMNS]]
        given = {field: fold(header) for field, header in self.columns if header}
        found = {}
        for field in TASK_FIELDS[self.task]:
            names = [name.rstrip("0123456789") for name in folded] if field in REPEATABLE else folded
            usual = (header for header in USUAL_HEADERS[field] if header not in given.values())
            for wanted in [given[field]] if field in given else usual:
                if positions := [i for i, name in enumerate(names) if wanted in (name, folded[i])]:
                    found[field] = positions
                    break
        return found

    def is_header(self, cells: Sequence[object]) -> bool:
        found = self.match(cells)
        return len(found) >= 2 and any(field in found for field in ("image", "image_id", "question_id"))

    def layout(self, headers: Sequence[object], place: str) -> dict[str, list[int]]:
        if len(headers) > MAX_COLUMNS:
            raise FedaimError(f"{self.path}, {place}: has over {MAX_COLUMNS:,} columns. Remove unused ones.")
        found = self.match(headers)
        for field, positions in found.items():
            if len(positions) > 1 and field not in REPEATABLE:
                raise FedaimError(f"{self.path}, {place}: two columns are named '{headers[positions[0]]}'. Rename one.")
        return found

    def no_header(self) -> FedaimError:
        expected = "image,caption" if self.task == "captioning" else "image,question,answer"
        return FedaimError(
            f"{self.path}: found no header like '{expected}' for the task {self.task}. Add one, or name "
            'your own in the `columns` setting, such as columns = { image = "photo id" }.'
        )

    def rows(self, records: Any, kind: str = "item") -> Iterator[Row]:
        """Rows from JSON-like objects, whose keys may differ from one to the next."""
        if not isinstance(records, list):
            raise FedaimError(f"{self.path}: expected a list of {kind}s. Is it an annotation file?")
        yield from self.placed_rows((f"{kind} {n}", record) for n, record in enumerate(records, 1))

    def placed_rows(self, records: Iterator[tuple[str, Any]]) -> Iterator[Row]:
        keys, layout = None, {}
        for place, record in records:
            if not isinstance(record, dict):
                raise FedaimError(f'{self.path}, {place}: expected an object such as {{"image": ...}}.')
            if keys != (keys := list(record)):
                layout = self.layout(keys, place)
            values = list(record.values())
            yield place, {**pick(values, layout), "columns": other_columns(keys, values, layout)}


def other_columns(headers: Sequence[Any], cells: Sequence[Any], layout: dict[str, list[int]]) -> dict[str, str]:
    used = {i for positions in layout.values() for i in positions}
    return {
        str(header).strip(): "" if cell is None else str(cell).strip()
        for i, (header, cell) in enumerate(zip(headers, cells, strict=False))
        if header and i not in used and not isinstance(cell, list | dict)
    }


def pick(cells: Sequence[Any], layout: dict[str, list[int]]) -> dict[str, Any]:
    return {
        field: cells[positions[0]] if len(positions) == 1 else [cells[i] for i in positions]
        for field, positions in layout.items()
    }
