"""Rows from delimited text, Flickr token files, xlsx and Parquet."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from fedaim.data.columns import Row, Schema, fold, other_columns, pick
from fedaim.data.limits import MAX_COLUMNS, MAX_ROWS
from fedaim.data.text_files import check_size
from fedaim.errors import FedaimError

TITLE_ROWS = 100  # how far down the header may stand
HEADER_LENGTH = 50_000
_TOKEN_LINE = re.compile(r"([^\t#,;|]+)#\d+(?:[\t ](.*))?")


def text_rows(text: str, schema: Schema) -> Iterator[Row]:
    if max(text.count("\n"), text.count("\r")) > MAX_ROWS:
        raise FedaimError(f"{schema.path}: has over {MAX_ROWS:,} lines. Split it and list the parts.")
    lines = io.StringIO(text, newline=None)
    for number, line in enumerate(islice(lines, TITLE_ROWS), 1):
        for separator in ",;\t|":
            headers = next(csv.reader([line[:HEADER_LENGTH]], delimiter=separator, skipinitialspace=True), [])
            if schema.is_header(headers):
                return _delimited_rows(lines, number, headers, separator, schema)
        if schema.task == "captioning" and re.match(r"[^\t#,;|]+\.\w{3,4}(\.\d)?#\d+\s", line):
            return _token_rows(text, number, schema)
    raise schema.no_header()


def _token_rows(text: str, first_line: int, schema: Schema) -> Iterator[Row]:
    for number, line in islice(enumerate(io.StringIO(text, newline=None), 1), first_line - 1, None):
        if match := _TOKEN_LINE.fullmatch(line.strip()):
            yield f"line {number}", {"image": match[1], "caption": match[2]}
        elif line.strip():
            raise FedaimError(f"{schema.path}, line {number}: expected 'photo.jpg#0', a tab and a caption.")


def _delimited_rows(
    lines: Iterable[str], header_line: int, headers: list[str], separator: str, schema: Schema
) -> Iterator[Row]:
    is_flickr30k = [fold(header) for header in headers[:3]] == ["imagename", "commentnumber", "comment"]
    # Flickr30k's own file quotes nothing, and some of its captions open with a quotation mark.
    reader = csv.reader(
        lines,
        delimiter=separator,
        quoting=csv.QUOTE_NONE if is_flickr30k and separator == "|" else csv.QUOTE_MINIMAL,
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
                yield f"line {line}", cells
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            raise FedaimError(
                f"{schema.path}, line {line}: a quotation mark is not closed, or a cell is too long "
                f'({error}). Put the whole cell in double quotes, and write "" for each one inside.'
            ) from None

    while not headers[-1].strip():
        headers.pop()
    return _rows_under(headers, f"line {header_line}", placed_cells(), schema)


def _rows_under(
    headers: Sequence[Any], header_place: str, body: Iterable[tuple[str, Sequence[Any]]], schema: Schema
) -> Iterator[Row]:
    layout = schema.layout(headers, header_place)
    header_again = pick(headers, layout)
    for place, cells in body:
        if any(cell is not None and str(cell).strip() for cell in cells):
            fields = pick([*cells, *[None] * (len(headers) - len(cells))], layout)
            if fields != header_again:
                yield place, {**fields, "columns": other_columns(headers, cells, layout)}


def xlsx_rows(schema: Schema) -> Iterator[Row]:
    """Every sheet that has the header."""
    from openpyxl import load_workbook

    found = False
    try:
        with schema.path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            check_size(schema.path, sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
            for sheet in load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()
                body = (
                    (f"sheet '{sheet.title}', row {number}", [_shown(cell) for cell in row[:MAX_COLUMNS]])
                    for number, row in enumerate(islice(sheet.iter_rows(), MAX_ROWS), 1)
                )
                for place, cells in islice(body, TITLE_ROWS):
                    if schema.is_header(cells):
                        found = True
                        yield from _rows_under(cells, place, body, schema)
                        break
    except FedaimError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise FedaimError(f"{schema.path}: is not a readable xlsx file ({error}). Save it again.") from None
    if not found:
        raise schema.no_header()


def _shown(cell: Any) -> Any:
    """A sheet stores 007 as the number 7 with the format 000."""
    if type(cell.value) is int and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


def parquet_rows(schema: Schema) -> Iterator[Row]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(schema.path) as file:
            groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
            check_size(schema.path, sum(group.total_byte_size for group in groups))
            if file.metadata.num_rows > MAX_ROWS:
                raise FedaimError(f"{schema.path}: has over {MAX_ROWS:,} rows. Split it and list the parts.")
            names = file.schema_arrow.names
            if not schema.is_header(names):
                raise schema.no_header()
            wanted = [names[i] for positions in schema.match(names).values() for i in positions]
            records = (row for batch in file.iter_batches(256, columns=wanted) for row in batch.to_pylist())
            yield from schema.placed_rows((f"row {n}", record) for n, record in enumerate(records, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise FedaimError(f"{schema.path}: is not readable Parquet ({error}). Save it again.") from None
