"""Rows from Parquet or Arrow, with the names of the images inside it."""

import json
from collections.abc import Iterator
from typing import Any

from fedaim.data.annotations.columns import Row, Schema
from fedaim.data.annotations.records import Records
from fedaim.data.annotations.text_files import check_size
from fedaim.data.containers.parquet_images import holds_images, list_images_in, open_parquet
from fedaim.data.containers.stored import check_expansion
from fedaim.data.images.packed import PackedImages
from fedaim.errors import FedaimError

_BATCH_BYTES = 256_000_000


def parquet_rows(schema: Schema, packed: PackedImages, content: bytes | None = None) -> Iterator[Row]:
    """`content` is for a file that had to be unpacked first."""
    path, records = schema.path, Records(schema)
    with open_parquet(path, content) as file:
        kinds = {column.name: column.type for column in file.schema}
        column = _image_column(schema, [name for name, kind in kinds.items() if holds_images(kind)])
        if column and content is not None:
            raise FedaimError(f"{path}: holds images, and is itself packed. Unpack it.")
        matched = {[*kinds][i] for positions in schema.match([*kinds]).values() for i in positions}
        wanted = [name for name, kind in kinds.items() if _is_text(kind, name in matched)]
        listed = list_images_in(path, column) if column else []
        size = path.stat().st_size if content is None else len(content)
        classes = _class_names(file.schema.metadata or {})
        for row, record in enumerate(_records(file, wanted, schema, size)):
            record |= {name: _named(record[name], names) for name, names in classes.items() if name in record}
            rows = records.fields(f"row {row + 1}", record)
            is_known = any(fields.keys() & {"caption", "question", "answer", "split"} for fields in rows)
            if (
                not row
                and rows
                and not (is_known or schema.is_one_of_several)
                and not (column and schema.task == "captioning")
            ):
                raise schema.no_header(list(kinds))
            for fields in rows:
                if column and any(name or digest for name, digest in listed[row]):
                    called = fields["image"] if isinstance(fields.get("image"), str) else ""
                    fields["image"] = packed.add_row(path, column, row, listed[row], called)
                yield f"row {row + 1}", fields


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Hugging Face stores a ClassLabel as a number, and the names of the numbers in the file's metadata."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        inner = {name: one[0] if isinstance(one, list) else one.get("feature", one) for name, one in features.items()}
        return {name: list(one["names"]) for name, one in inner.items() if one.get("_type") == "ClassLabel"}
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError):
        return {}


def _named(value: Any, names: list[str]) -> Any:
    """-1 stands for no label."""
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    return value if type(value) is not int or value >= len(names) else names[value] if value >= 0 else None


def _image_column(schema: Schema, candidates: list[str]) -> str | None:
    if not candidates:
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
    sizes = [size for name, size in file.sizes if name in columns or name.partition(".")[0] in columns]
    check_size(schema.path, sum(sizes))
    # One stored value may fill every row of a batch.
    rows, read = max(1, min(256, _BATCH_BYTES // max([1, *sizes]))), 0
    for batch in (one for group in range(len(file.group_rows)) for one in file.batches(rows, columns, group)):
        read += batch.nbytes
        check_size(schema.path, read)
        check_expansion(schema.path, packed_size, read)
        yield from batch.to_pylist()
