"""Rows from the sheets of an xlsx file."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any

from fedaim.data.annotations.columns import Row, Schema
from fedaim.data.annotations.headerless import filled
from fedaim.data.annotations.tables import TITLE_ROWS, headed_rows, headerless_rows
from fedaim.data.annotations.text_files import check_size
from fedaim.data.containers.stored import check_expansion
from fedaim.data.limits import MAX_COLUMNS, MAX_ROWS
from fedaim.data.split_names import split_named
from fedaim.errors import FedaimError


def xlsx_rows(content: bytes, schema: Schema) -> Iterator[Row]:
    """Every sheet that has the header or, if none has, the first that is a table without one."""
    from openpyxl import load_workbook

    try:
        with io.BytesIO(content) as file, warnings.catch_warnings(action="ignore"):
            size = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
            check_size(schema.path, size)
            check_expansion(schema.path, len(content), size)
            sheets = load_workbook(file, read_only=True, data_only=True).worksheets
            tables = [headed_rows(_sheet_cells(sheet), schema) for sheet in sheets]
            for i, sheet in enumerate(sheets):
                if not any(tables):
                    tables[i] = headerless_rows(_sheet_cells(sheet), schema)
            if not any(tables):
                raise schema.no_header()
            for sheet, rows in zip(sheets, tables, strict=True):
                if rows:
                    split = split_named(sheet.title)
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


def _shown(cell: Any) -> Any:
    """A sheet stores 007 as the number 7 with the format 000."""
    if type(cell.value) is int and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value
