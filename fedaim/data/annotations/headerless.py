"""Finds the columns of a table that has no header: by the positions that the user gave, or in their usual order."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fedaim.data.annotations.columns import USUAL_HEADERS, Schema, fold
from fedaim.data.images.files import has_image_suffix
from fedaim.settings.data import Columns

USUAL_ORDER = {"captioning": ["image", "caption"], "vqa": ["image", "question", "answer"]}


def last_position(schema: Schema) -> int:
    """The furthest of the given columns if all are positions, else 0."""
    given = [str(header) for header in schema.given.values() if header != ""]
    return max(map(int, given)) if given and all(re.fullmatch(r"\d{1,3}", header) for header in given) else 0


def filled(cells: Sequence[Any]) -> int:
    """How many cells there are, up to the last that is not empty."""
    return max((i for i, cell in enumerate(cells, 1) if cell is not None and str(cell).strip()), default=0)


def find_table(rows: Sequence[Sequence[Any]], schema: Schema) -> tuple[int, list[str]] | None:
    """From a file's first rows: the index at which the data starts, and headers for it. None if they are no table."""
    start = next((i for i, row in enumerate(rows) if filled(row) > 1), len(rows))  # below any title
    body = [[str(cell or "").strip() for cell in row] for row in rows[start:] if filled(row)]
    if not body or any(len(row) < 2 for row in body):
        return None
    width = max(map(filled, body))
    if last := last_position(schema):
        image = int(schema.given.get("image") or 1) - 1
        is_header = replace(schema, columns=Columns()).is_header(body[0]) or _stands_out(body, image)
        is_header = is_header or body[0][:width] == [str(n) for n in range(width)]  # as a data frame writes it
        return (
            (start + is_header, [f"column {n}" for n in range(1, max(map(len, body)) + 1)]) if width >= last else None
        )
    order = list(USUAL_ORDER[schema.task])
    if schema.is_results and schema.task == "vqa" and width == 2:
        order = ["question_id" if all(row[0].isdecimal() for row in body) else "image", "answer"]
    if any(schema.given.values()) or len(body) < 2 or width != len(order):
        return None
    if (texts := schema.match(body[0]).keys() & order[1:]) and not any(map(has_image_suffix, body[0])):
        return _under_an_id(body[0][:width], start, schema) if len(texts) == width - 1 else None
    named = [i for i in range(width) if all(i < len(row) and has_image_suffix(row[i]) for row in body)]
    if named and named[0] > 0:
        order.insert(named[0], order.pop(0))
    elif (
        _stands_out(body, 0)
        or fold(body[0][0]) in ("id", *USUAL_HEADERS["image"], *USUAL_HEADERS["image_id"])
        or not all(has_image_suffix(row[0]) or re.fullmatch(r"[\w./\\-]*", row[0]) for row in body)
    ):
        return None
    asked = {name: sum(row[i].endswith(("?", "？")) for row in body if i < len(row)) for i, name in enumerate(order)}
    if "question" in order and asked["answer"] > asked["question"]:
        return None
    schema.note(f"has no header, so its columns were read as {', '.join(order)}. `columns` can give other positions.")
    return start, order


def _under_an_id(header: list[str], start: int, schema: Schema) -> tuple[int, list[str]] | None:
    """In "ID,Caption", nothing else could name the image. Beside a question, an id may be the question's."""
    ids = [cell for cell in header if fold(cell) == "id"]
    if schema.task != "captioning" or not ids:
        return None
    schema.note(f"took '{ids[0]}' as the name of the image.")
    return start + 1, ["image" if cell in ids else cell for cell in header]


def _stands_out(body: list[list[str]], column: int) -> bool:
    """A first row that names no image file, above one that does, is a header in words that we do not know."""
    names = [row[column] if column < len(row) else "" for row in body[:2]]
    return len(names) == 2 and not has_image_suffix(names[0]) and has_image_suffix(names[1])
