"""Tells an annotation file's format by its content, and hands it to that format's parser."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fedaim.data.annotations.collection import Collection
from fedaim.data.annotations.columns import Row, Schema
from fedaim.data.annotations.headers import fold
from fedaim.data.annotations.json_formats import is_json, json_rows
from fedaim.data.annotations.parquet import parquet_rows
from fedaim.data.annotations.records import Records
from fedaim.data.annotations.tables import text_rows
from fedaim.data.annotations.text_files import decode_text, read_bytes
from fedaim.data.annotations.workbooks import xlsx_rows
from fedaim.data.annotations.xml_records import is_xml, records_in
from fedaim.data.containers.archives import ZIP_MAGIC, is_archive
from fedaim.data.containers.parquet_images import PARQUET_MAGIC, is_parquet
from fedaim.data.images.packed import PackedImages, may_hold_base64
from fedaim.errors import FedaimError

_UNREAD_FORMATS = {
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Excel file. Save it as xlsx or CSV",
    b"ARROW1": "is an Arrow file in Feather's format. Save it with `to_parquet`",
    b"\xff\xff\xff\xff": "is an Arrow file, and is itself packed. Unpack it",
    b"7z\xbc\xaf": "is a 7-Zip archive. Unpack it",
    b"Rar!\x1a": "is a RAR archive. Unpack it",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Unpack it",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
}


def rows_of(schema: Schema, encoding: str, packed: PackedImages) -> Iterator[Row]:
    """Images that lie inside the file are added to `packed`."""
    path = schema.path
    if path.is_dir() or is_archive(path):
        return Collection(
            schema, encoding, packed, lambda at: rows_of(replace(schema, path=at), encoding, packed)
        ).rows()
    if is_parquet(path):
        return parquet_rows(schema, packed)
    content = read_bytes(path)
    if content.startswith(PARQUET_MAGIC):
        return parquet_rows(schema, packed, content)
    if content.startswith(ZIP_MAGIC):
        return xlsx_rows(content, schema)
    for magic, problem in _UNREAD_FORMATS.items():
        if content.startswith(magic):
            raise FedaimError(f"{path}: {problem}.")
    text = decode_text(content, path, encoding)
    del content
    if not text.strip():
        raise FedaimError(f"{path}: is empty. Check the file.")
    if re.match(r"\s*(```|//|/\*|#)[^\n]*\n\s*(\{\s*\"|\[\s*\{)", text[:10_000]):
        raise FedaimError(f"{path}, line 1: is a comment or a Markdown fence, which JSON does not allow. Remove it.")
    if is_xml(text):
        return Records(schema).listed(records_in(text, path))
    rows = json_rows(text, schema) if is_json(text) else text_rows(text, schema)
    return _with_embedded_images(rows, path, packed) if may_hold_base64(text) else rows


def _with_embedded_images(found: Iterator[Row], path: Path, packed: PackedImages) -> Iterator[Row]:
    """A table that holds its images stores each once. The other rows about it give that row's `index`."""
    rows, by_index = [], dict[str, str]()
    for place, fields in found:
        cell = fields.pop("maybe_embedded", None) or fields.get("image")
        index = next((value for header, value in fields.get("columns", {}).items() if fold(header) == "index"), "")
        if (name := packed.named(cell, path)) != cell:
            by_index[index] = fields["image"] = cell = name
        rows.append((place, fields, cell))
    for place, fields, cell in rows:
        if isinstance(cell, str | int) and (index := str(cell).strip()).isdecimal() and by_index.keys() - {""}:
            fields["image"], fields["no_image"] = by_index.get(index), f"names the row {index}, which holds no image"
        yield place, fields
