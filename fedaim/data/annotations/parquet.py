"""Rows from Parquet, with the names of the images inside it."""

from collections.abc import Iterator
from typing import Any

from fedaim.data.annotations.columns import Row, Schema
from fedaim.data.annotations.records import Records
from fedaim.data.annotations.text_files import check_size
from fedaim.data.containers.parquet_images import chunk_sizes, holds_images, list_images_in, open_parquet
from fedaim.data.containers.stored import check_expansion
from fedaim.data.images.packed import PackedImages
from fedaim.errors import FedaimError

_BATCH_BYTES = 256_000_000


def parquet_rows(schema: Schema, packed: PackedImages, content: bytes | None = None) -> Iterator[Row]:
    """`content` is for a file that had to be unpacked first."""
    path, records = schema.path, Records(schema)
    with open_parquet(path, content) as file:
        kinds = {column.name: column.type for column in file.schema_arrow}
        column = _image_column(schema, [name for name, kind in kinds.items() if holds_images(kind)])
        if column and content is not None:
            raise FedaimError(f"{path}: holds images, and is itself packed. Unpack it.")
        matched = {[*kinds][i] for positions in schema.match([*kinds]).values() for i in positions}
        wanted = [name for name, kind in kinds.items() if _is_text(kind, name in matched)]
        if schema.as_first_release:
            wanted = [name for name in kinds if name in matched]
        listed = list_images_in(path, column) if column else []
        size = path.stat().st_size if content is None else len(content)
        for row, record in enumerate(_records(file, wanted, schema, size)):
            rows = records.fields(f"row {row + 1}", record)
            is_known = any(fields.keys() & {"caption", "question", "answer", "split"} for fields in rows)
            if not row and rows and not is_known and not (column and schema.task == "captioning"):
                raise schema.no_header(list(kinds))
            for fields in rows:
                if column and any(name or digest for name, digest in listed[row]):
                    called = fields["image"] if isinstance(fields.get("image"), str) else ""
                    fields["image"] = packed.add_row(path, column, row, listed[row], called)
                yield f"row {row + 1}", fields


def _image_column(schema: Schema, candidates: list[str]) -> str | None:
    if schema.as_first_release or not candidates:
        return None
    named = [candidates[i] for i in schema.match(candidates).get("image", ())]
    if "image" in schema.given:
        return next(iter(named), None)
    column = (named or candidates)[0]
    if len(candidates) > 1:
        schema.note(f"has images under {', '.join(candidates)}. Only '{column}' is read; `columns` can name another.")
    return column


def _is_text(kind: Any, is_matched: bool) -> bool:
    """Images, and lists of numbers such as embeddings, may be far larger than the text."""
    leaves = list(_leaves(kind))
    is_plain = kind.num_fields == 0 or is_matched or any("string" in leaf for leaf in leaves)
    return is_plain and not any("binary" in leaf for leaf in leaves)


def _leaves(kind: Any) -> Iterator[str]:
    if not kind.num_fields:
        yield str(kind)
    for i in range(kind.num_fields):
        yield from _leaves(kind.field(i).type)


def _records(file: Any, columns: list[str], schema: Schema, packed_size: int) -> Iterator[dict[str, Any]]:
    sizes = [size for name, size in chunk_sizes(file) if name in columns or name.partition(".")[0] in columns]
    check_size(schema.path, sum(sizes))
    # One stored value may fill every row of a batch.
    rows, read = max(1, min(256, _BATCH_BYTES // max([1, *sizes]))), 0
    for batch in file.iter_batches(rows, columns=columns, use_threads=False):
        read += batch.nbytes
        check_size(schema.path, read)
        check_expansion(schema.path, packed_size, read)
        yield from batch.to_pylist()
