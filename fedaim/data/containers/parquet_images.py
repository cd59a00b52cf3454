"""Streams the images that a Parquet or Arrow file holds, as Hugging Face stores them: bytes, and perhaps a path."""

import hashlib
import io
import os
import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

from fedaim.data.containers.remembered import Remembered, has_settled
from fedaim.data.containers.stored import Stored, TooLarge, check_expansion, stamp
from fedaim.data.limits import MAX_ROWS
from fedaim.errors import FedaimError

PARQUET_MAGIC, _ARROW_MAGIC = b"PAR1", b"\xff\xff\xff\xff"
ListedImage = tuple[str, str]  # its path and the SHA-256 of its bytes; either may be ""
_reading = threading.Lock()


def is_parquet(path: Path) -> bool:
    """Or an Arrow stream, which is read the same way."""
    return _magic(path) in (PARQUET_MAGIC, _ARROW_MAGIC)


def _magic(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(4)


class _Parquet:
    def __init__(self, source: Path | IO[bytes]) -> None:
        from pyarrow.parquet import ParquetFile

        self._file = ParquetFile(source, buffer_size=2**20, pre_buffer=False)  # or a whole row group is read at once
        groups = list(map(self._file.metadata.row_group, range(self._file.metadata.num_row_groups)))
        chunks = (group.column(i) for group in groups for i in range(group.num_columns))
        self.schema, self.group_rows = self._file.schema_arrow, [group.num_rows for group in groups]
        self.sizes = [(chunk.path_in_schema, chunk.total_uncompressed_size) for chunk in chunks]  # in each group

    def batches(self, rows: int, columns: list[str], group: int) -> Iterator[Any]:
        return self._file.iter_batches(rows, row_groups=[group], columns=columns, use_threads=False)


class _Arrow:
    """As `save_to_disk` writes it. The file is mapped, and not read into memory."""

    def __init__(self, path: Path) -> None:
        import pyarrow

        stream, self._groups = pyarrow.ipc.open_stream(pyarrow.memory_map(str(path))), []
        self.schema, self.group_rows, self.sizes, size = stream.schema, [], [], 0
        for group in stream:
            check_expansion(path, path.stat().st_size, size := size + group.get_total_buffer_size())
            group.validate(full=True)
            self._groups.append(group)
            self.group_rows.append(group.num_rows)
            self.sizes += [(name, column.nbytes) for name, column in zip(group.schema.names, group, strict=True)]

    def batches(self, rows: int, columns: list[str], group: int) -> Iterator[Any]:
        return (self._groups[group].select(columns).slice(i, rows) for i in range(0, self.group_rows[group], rows))


def _open(path: Path) -> _Parquet | _Arrow:
    return _Arrow(path) if _magic(path) == _ARROW_MAGIC else _Parquet(path)


@contextmanager
def open_parquet(path: Path, content: bytes | None = None) -> Iterator[_Parquet | _Arrow]:
    """Within the limits. Whatever goes wrong with the file inside this block becomes a FedaimError."""
    import pyarrow

    try:
        file = _open(path) if content is None else _Parquet(io.BytesIO(content))
        if sum(file.group_rows) > MAX_ROWS:
            raise FedaimError(f"{path}: has over {MAX_ROWS:,} rows. Split it and list the parts.")
        size = path.stat().st_size if content is None else len(content)
        check_expansion(path, size, sum(size for _, size in file.sizes))
        yield file
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        kind = "Arrow" if _magic(path) == _ARROW_MAGIC else "Parquet"
        raise FedaimError(f"{path}: is not readable {kind} ({str(error).strip()}). Save it again.") from None


def holds_images(kind: Any) -> bool:
    from pyarrow import types

    if types.is_list(kind) or types.is_large_list(kind):
        kind = kind.value_type
    if types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)


def image_columns(path: Path) -> list[str]:
    with open_parquet(path) as file:
        return [column.name for column in file.schema if holds_images(column.type)]


def _cells(file: Any, column: str, first_group: int = 0) -> Iterator[Any]:
    """A row at a time, since one stored image may stand for any number of rows."""
    for group in range(first_group, len(file.group_rows)):
        for batch in file.batches(1, [column], group):
            yield batch.column(0)[0]


def _images(cell: Any) -> list[tuple[str, bytes]]:
    value = cell.as_py()
    items = [
        item if isinstance(item, dict) else {"bytes": item} for item in (value if type(value) is list else [value])
    ]
    return [(str(item.get("path") or ""), item["bytes"] or b"") for item in items]


def list_images_in(path: Path, column: str) -> list[list[ListedImage]]:
    """By row. It takes one pass over the images, and none once it is remembered."""
    remembered, now = Remembered(path, "parquet"), stamp(path)
    if (known := remembered.recall(column, now)) is not None:
        return known
    rows, size, may_keep = [], 0, has_settled(now)
    with open_parquet(path) as file:
        for images in map(_images, _cells(file, column)):
            size += sum(len(name) + len(content) + 100 for name, content in images)
            check_expansion(path, now[0], size)
            rows.append([(name, hashlib.sha256(content).hexdigest() if content else "") for name, content in images])
    if may_keep:
        remembered.keep(column, now, rows)
        remembered.save()
    return rows


class _Cursor:
    """Reads forwards, and starts again at a row's group when that is nearer."""

    def __init__(self, path: Path, column: str) -> None:
        self._file, self._column = _open(path), column
        self._starts = list(accumulate(self._file.group_rows, initial=0))
        self._cells: Iterator[Any] = iter(())
        self._row, self._cell = self._starts[-1], None

    def images(self, row: int) -> list[tuple[str, bytes]]:
        group = bisect_right(self._starts, row) - 1
        if not self._starts[group] - 1 <= self._row <= row:
            self._cells, self._row = _cells(self._file, self._column, group), self._starts[group] - 1
        while self._row < row:
            self._cell, self._row = next(self._cells), self._row + 1
        return _images(self._cell)


@lru_cache(maxsize=1)
def _cursor(path: Path, column: str, _: object) -> _Cursor:
    return _Cursor(path, column)


@dataclass(frozen=True, slots=True)
class InParquet(Stored):
    column: str = ""
    item: int = 0  # among the row's images; `position` is the row

    def open(self, limit: int) -> IO[bytes]:
        import pyarrow

        with _reading:
            try:
                cursor = _cursor(self.path, self.column, (stamp(self.path), os.getpid()))
                content = cursor.images(self.position)[self.item][1]
            except (pyarrow.ArrowException, OSError, StopIteration, IndexError) as error:
                _cursor.cache_clear()
                raise OSError(str(error) or "its row is gone") from None
        if len(content) > limit:
            raise TooLarge
        return io.BytesIO(content)
