"""Rows from delimited text and Flickr token files."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from fedaim.data.annotations.columns import Row, Schema, fold
from fedaim.data.annotations.headerless import filled, find_table, last_position
from fedaim.data.limits import MAX_ROWS
from fedaim.errors import FedaimError

TITLE_ROWS = 100  # how far down the header may stand
HEADER_LENGTH = 50_000
csv.field_size_limit(20_000_000)  # a cell may hold an image as base64
_TOKEN_LINE = re.compile(r"([^\t#,;|]+)#\d+(?:[\t ](.*))?")


def text_rows(text: str, schema: Schema) -> Iterator[Row]:
    if max(text.count("\n"), text.count("\r")) > MAX_ROWS:
        raise FedaimError(f"{schema.path}: has over {MAX_ROWS:,} lines. Split it and list the parts.")
    lines = io.StringIO(text, newline=None)
    first_lines = [line[:HEADER_LENGTH] for line in islice(lines, TITLE_ROWS)]
    for number, line in enumerate(first_lines, 1):
        for separator in ",;\t|":
            headers = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if _is_header(headers, number, schema):
                return _delimited_rows(lines, number, headers[: filled(headers)], separator, schema)
        if schema.task == "captioning" and re.match(r"[^\t#,;|]+\.\w{3,4}(\.\d)?#\d+\s", line):
            return _token_rows(text, number, schema)
    return _headerless_text(lines, first_lines, schema)


def _is_header(cells: Sequence[Any], number: int, schema: Schema) -> bool:
    """Positions fit any row. Only a first row that spells them out, for headers given as text, is a header then."""
    if last_position(schema) and not (number == 1 and all(h in cells for h in schema.given.values() if h)):
        return False
    return schema.is_header(cells)


def _lines_below(lines: io.StringIO, count: int) -> Iterator[str]:
    lines.seek(0)
    return islice(lines, count, None)


def _headerless_text(lines: io.StringIO, first_lines: list[str], schema: Schema) -> Iterator[Row]:
    for separator in "\t|;,":
        reader, rows, ends = csv.reader(first_lines, delimiter=separator, skipinitialspace=True), [], [0]
        with suppress(csv.Error):
            for cells in reader:
                rows.append(cells)
                ends.append(reader.line_num)
        if table := find_table(rows, schema):
            return _delimited_rows(lines, ends[table[0]], table[1], separator, schema)
    # A name, a space, and the rest of the line.
    splits = max(1, last_position(schema) - 1)
    if schema.task == "captioning" and (
        table := find_table([line.split(None, splits) for line in first_lines], schema)
    ):
        body = enumerate(_lines_below(lines, table[0]), table[0] + 1)
        return _rows_under(table[1], "line 1", ((f"line {n}", line.split(None, splits)) for n, line in body), schema)
    split = (next(csv.reader([line], delimiter=mark)) for line in first_lines if line.strip() for mark in ",;\t|")
    raise schema.no_header(next((row for row in split if filled(row) > 1), ()))


def _is_unquoted(lines: Iterable[str], separator: str, width: int) -> bool:
    """Most files with tabs or pipes quote nothing. Then every line has every cell, whatever quotes it holds."""
    return separator in "\t|" and all(line.count(separator) == width - 1 for line in lines if line.strip())


def _unquoted(cell: str) -> str:
    inside = cell.strip()[1:-1]
    is_quoted = cell.strip() == f'"{inside}"' and '"' not in inside.replace('""', "")
    return inside.replace('""', '"') if is_quoted else cell


def _token_rows(text: str, first_line: int, schema: Schema) -> Iterator[Row]:
    for number, line in islice(enumerate(io.StringIO(text, newline=None), 1), first_line - 1, None):
        if match := _TOKEN_LINE.fullmatch(line.strip()):
            yield f"line {number}", {"image": match[1], "caption": match[2]}
        elif line.strip():
            raise FedaimError(f"{schema.path}, line {number}: expected 'photo.jpg#0', a tab and a caption.")


def _delimited_rows(
    lines: io.StringIO, header_line: int, headers: list[str], separator: str, schema: Schema
) -> Iterator[Row]:
    is_flickr30k = [fold(header) for header in headers[:3]] == ["imagename", "commentnumber", "comment"]
    # Flickr30k's own file quotes nothing, and some of its captions open with a quotation mark.
    is_literal = is_flickr30k and separator == "|"
    is_unquoted = not is_literal and _is_unquoted(_lines_below(lines, header_line), separator, len(headers))
    reader = csv.reader(
        _lines_below(lines, header_line),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if is_literal or is_unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )

    def placed_cells() -> Iterator[tuple[str, list[str]]]:
        line = header_line + 1
        try:
            for cells in reader:
                # One of its rows lacks the separator after the comment's number.
                if is_flickr30k and len(cells) > 1 and not any(cells[2:]):
                    cells = [cells[0], *cells[1].split(maxsplit=1)]
                if any(cell.strip() for cell in cells[len(headers) :]):
                    raise FedaimError(
                        f"{schema.path}, line {line}: has more cells than the header. "
                        f"Put text that holds {separator!r} in double quotes."
                    )
                yield f"line {line}", [_unquoted(c) if '"' in c else c for c in cells] if is_unquoted else cells
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            raise FedaimError(
                f"{schema.path}, line {line}: a quotation mark is not closed, or a cell is too long "
                f'({error}). Put the whole cell in double quotes, and write "" for each one inside.'
            ) from None

    return _rows_under(headers, f"line {header_line}", placed_cells(), schema)


def _rows_under(
    headers: Sequence[Any], header_place: str, body: Iterable[tuple[str, Sequence[Any]]], schema: Schema
) -> Iterator[Row]:
    layout = schema.layout(headers, header_place)
    header_again = {**layout.pick(headers), "columns": None}
    for place, cells in body:
        if any(cell is not None and str(cell).strip() for cell in cells):
            fields = layout.pick([*cells, *[None] * (len(headers) - len(cells))])
            if {**fields, "columns": None} != header_again:
                yield place, fields


def headed_rows(body: Iterator[tuple[str, list[Any]]], schema: Schema) -> Iterator[Row] | None:
    """From rows that are cells already, each with its place. None if there is no header among the first."""
    for number, (place, cells) in enumerate(islice(body, TITLE_ROWS), 1):
        if _is_header(cells, number, schema):
            return _rows_under(cells, place, body, schema)
    return None


def headerless_rows(body: Iterator[tuple[str, list[Any]]], schema: Schema) -> Iterator[Row] | None:
    first = list(islice(body, TITLE_ROWS))
    table = find_table([cells for _, cells in first], schema)
    return _rows_under(table[1], "row 1", chain(first[table[0] :], body), schema) if table else None
