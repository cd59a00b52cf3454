"""Rows from delimited text, Flickr token files and xlsx."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from fedaim.data.columns import Row, Schema, fold
from fedaim.data.headerless import filled, find_table, last_position
from fedaim.data.limits import MAX_COLUMNS, MAX_ROWS
from fedaim.data.split_names import split_named
from fedaim.data.stored import check_expansion
from fedaim.data.text_files import check_size
from fedaim.errors import FedaimError

TITLE_ROWS = 100  # how far down the header may stand
HEADER_LENGTH = 50_000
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
    return _headerless_rows(lines, first_lines, schema)


def _is_header(cells: Sequence[Any], number: int, schema: Schema) -> bool:
    """Positions fit any row. Only a first row that spells them out, for headers given as text, is a header then."""
    if last_position(schema) and not (number == 1 and all(h in cells for h in schema.given.values() if h)):
        return False
    return schema.is_header(cells)


def _lines_below(lines: io.StringIO, count: int) -> Iterator[str]:
    lines.seek(0)
    return islice(lines, count, None)


def _headerless_rows(lines: io.StringIO, first_lines: list[str], schema: Schema) -> Iterator[Row]:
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
    raise schema.no_header()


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
    is_unquoted = not (is_literal or schema.as_first_release) and _is_unquoted(
        _lines_below(lines, header_line), separator, len(headers)
    )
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


def xlsx_rows(content: bytes, schema: Schema) -> Iterator[Row]:
    """Every sheet that has the header or, if none has, the first that is a table without one."""
    from openpyxl import load_workbook

    try:
        with io.BytesIO(content) as file, warnings.catch_warnings(action="ignore"):
            size = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
            check_size(schema.path, size)
            check_expansion(schema.path, len(content), size)
            sheets = load_workbook(file, read_only=True, data_only=True).worksheets
            tables = [_headed_sheet(sheet, schema) for sheet in sheets]
            for i, sheet in enumerate(sheets):
                if not any(tables):
                    tables[i] = _headerless_sheet(sheet, schema)
            if not any(tables):
                raise schema.no_header()
            for sheet, rows in zip(sheets, tables, strict=True):
                if rows:
                    split = "" if schema.as_first_release else split_named(sheet.title)
                    yield from ((place, {**fields, "named_split": split, "part": split}) for place, fields in rows)
                elif any(filled(cells) > 1 for _, cells in islice(_sheet_cells(sheet), TITLE_ROWS)):
                    yield f"sheet '{sheet.title}'", {"left_out": "has no header"}
    except FedaimError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise FedaimError(f"{schema.path}: is not a readable xlsx or zip file ({error}). Save it again.") from None


def _sheet_cells(sheet: Any) -> Iterator[tuple[str, list[Any]]]:
    sheet.reset_dimensions()
    for number, row in enumerate(islice(sheet.iter_rows(), MAX_ROWS), 1):
        yield f"sheet '{sheet.title}', row {number}", [_shown(cell) for cell in row[:MAX_COLUMNS]]


def _headed_sheet(sheet: Any, schema: Schema) -> Iterator[Row] | None:
    body = _sheet_cells(sheet)
    for number, (place, cells) in enumerate(islice(body, TITLE_ROWS), 1):
        if _is_header(cells, number, schema):
            return _rows_under(cells, place, body, schema)
    return None


def _headerless_sheet(sheet: Any, schema: Schema) -> Iterator[Row] | None:
    body = _sheet_cells(sheet)
    first = list(islice(body, TITLE_ROWS))
    table = find_table([cells for _, cells in first], schema)
    return _rows_under(table[1], "row 1", chain(first[table[0] :], body), schema) if table else None


def _shown(cell: Any) -> Any:
    """A sheet stores 007 as the number 7 with the format 000."""
    if type(cell.value) is int and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value
