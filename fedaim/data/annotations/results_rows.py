"""Reads a file of predictions: with every cell of each row, and also where it holds nothing but the predictions."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedaim.data.annotations.columns import TEXT_FIELD, Layout, Row, Schema, fold
from fedaim.data.annotations.readers import Reader
from fedaim.data.annotations.text_files import parse_json, read_text
from fedaim.data.images.files import has_image_suffix
from fedaim.data.limits import MAX_ROWS
from fedaim.errors import FedaimError

_PREDICTION_WORDS = re.compile(
    "pred|generat|respon|output|hyp|completion|reply|candidate|guess|(model|llm|vlm|gpt|ai)(answer|caption|report|text)"
)
_TWO_CELLS = re.compile(r".*(\t|\||[,;]\S)|\S*\d\S*[,;] ")


def names_a_prediction(header: str) -> bool:
    return _PREDICTION_WORDS.search(fold(header)) is not None


class _WholeLayout(Layout):
    """A row gains `header`, that of its prediction, and `cells`, all the others by their headers."""

    def __init__(self, headers: Sequence[object], positions: dict[str, list[int]], text_field: str) -> None:
        super().__init__(headers, positions)
        self._headers, self._own = [str(header).strip() for header in headers], positions.get(text_field, [])

    def pick(self, cells: Sequence[Any]) -> dict[str, Any]:
        others = {header: cells[i] for i, header in enumerate(self._headers) if i not in self._own}
        return super().pick(cells) | {"header": self._headers[self._own[0]] if self._own else "", "cells": others}


@dataclass(frozen=True)
class _ResultsSchema(Schema):
    needs_ids: bool = True
    is_told: bool = False  # the column of predictions was named for this file alone

    def _is_for_the_other_file(self, name: str, folded: list[str]) -> bool:
        return not self.is_told and super()._is_for_the_other_file(name, folded)

    def layout(self, headers: Sequence[object], place: str) -> Layout:
        return _WholeLayout(headers, super().layout(headers, place).positions, TEXT_FIELD[self.task])

    def is_header(self, cells: Sequence[object]) -> bool:
        return super().is_header(cells) if self.needs_ids else TEXT_FIELD[self.task] in self.match(cells)


@dataclass
class ResultsReader(Reader):
    needs_ids: bool = True
    is_told: bool = False

    def _schema(self, path: Path) -> Schema:
        kind = {"is_results": True, "may_lack_columns": True, "needs_ids": self.needs_ids, "is_told": self.is_told}
        return _ResultsSchema(path, self.task, self.columns, self.findings, self.reading, **kind)

    def predictions(self, path: Path) -> list[Row]:
        return [row for row in self.rows(path) if "listing" not in row[1] and "left_out" not in row[1]]

    def without_ids(self, path: Path) -> list[Row]:
        """A second way to read a file, in which nothing names a sample. Empty if it is no such file."""
        self.needs_ids = False
        with suppress(FedaimError, csv.Error):
            if texts := self._bare_texts(path):
                return [(f"item {n}", {TEXT_FIELD[self.task]: [text]}) for n, text in enumerate(texts, 1)]
        with suppress(FedaimError):
            rows = self.predictions(path)
            if not any(names_a_sample(fields) for _, fields in rows):
                return rows
        return []

    def _bare_texts(self, path: Path) -> list[Any]:
        """A JSON list of texts, a table of one column, or a text on each line. A blank line is an empty text."""
        text = read_text(path, self.encoding).rstrip()
        if text.count("\n") > MAX_ROWS:
            return []
        if text.lstrip().startswith(("[", "{")):
            found = parse_json(text, path)
            found = next(iter(found.values())) if isinstance(found, dict) and len(found) == 1 else found
            items = (
                [item[0] if type(item) is list and len(item) == 1 else item for item in found]
                if type(found) is list
                else []
            )
            return [] if any(isinstance(item, dict | list) for item in items) else items
        first, *rest = lines = re.split(r"\r\n|\r|\n", text)
        header = first.strip().strip('"')
        is_known = TEXT_FIELD[self.task] in self._schema(path).match([header])
        if is_known or (re.fullmatch(r"\w+_\w+", header) and names_a_prediction(header)):
            return [",".join(cells) for cells in csv.reader(io.StringIO("\n".join(rest)), strict=True)]
        return [] if 2 * sum(map(self._may_name_a_sample, lines)) >= len(lines) else lines

    def _may_name_a_sample(self, line: str) -> bool:
        opening = (line.split() or [""])[0].rstrip(",;:")
        is_numbered = self.task == "captioning" and any(map(str.isdigit, opening))
        return is_numbered or has_image_suffix(opening) or _TWO_CELLS.match(line) is not None


def names_a_sample(fields: dict[str, Any]) -> bool:
    return not fields.keys().isdisjoint({"image", "image_id", "question_id"})
