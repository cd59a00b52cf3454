"""Opens annotation files as bytes, text and JSON, within the limits."""

import io
import json
import sys
from pathlib import Path
from typing import Any

from fedaim.data.containers.archives import DAMAGE, archive_files, decompressor, is_archive
from fedaim.data.containers.stored import OnDisk, Stored, TooLarge, check_expansion, why
from fedaim.data.limits import MAX_FILE_BYTES
from fedaim.errors import FedaimError


def check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise FedaimError(
            f"{path}: holds more than {MAX_FILE_BYTES // 10**6:,} MB of data. Split it and list the parts."
        )


def _find(path: Path) -> Stored:
    """A path may lead into an archive, as "data.zip/train.csv" does."""
    archive = None if path.exists() else next(filter(is_archive, path.parents), None)
    if archive is None:
        return OnDisk(path)
    if found := archive_files(archive).get(path.relative_to(archive).as_posix()):
        return found
    raise FedaimError(f"{path}: is not in that archive. Check the path.")


def read_bytes(source: Path | Stored) -> bytes:
    """Unpacked, if the file is compressed with gzip, bzip2 or xz."""
    label = source if isinstance(source, Path) else source.label
    try:
        with (_find(source) if isinstance(source, Path) else source).open(MAX_FILE_BYTES) as file:
            content = file.read()
    except OSError as error:
        check_size(label, MAX_FILE_BYTES + 1 if isinstance(error, TooLarge) else 0)
        raise FedaimError(f"{label}: cannot be read ({why(error)}). Check the path.") from None
    if not (unpack := decompressor(content[:6])):
        return content
    try:
        with unpack(io.BytesIO(content)) as file:
            while file.read(2**20):  # measured first, so that what is refused never takes memory
                check_size(label, file.tell())
                check_expansion(label, len(content), file.tell())
            file.seek(0)
            return file.read()
    except DAMAGE as error:
        raise FedaimError(f"{label}: cannot be unpacked ({why(error)}). Copy it again.") from None


def read_text(source: Path | Stored, encoding: str = "utf-8") -> str:
    return decode_text(read_bytes(source), source if isinstance(source, Path) else source.label, encoding)


def decode_text(content: bytes, path: Path, encoding: str) -> str:
    fix = 'Save it as UTF-8, or name its encoding in the `encoding` setting, such as "cp1252" or "utf-16".'
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        place = ""
        if isinstance(error, UnicodeDecodeError):
            place = ", line " + str(error.object.count(b"\n", 0, error.start) + 1)
        raise FedaimError(f"{path}{place}: is not {encoding} text. {fix}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise FedaimError(f"{path}, line {line}: holds a NUL character, so it may not be {encoding} text. {fix}")
    return text


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """Decimals stay as they were written: an answer of 2.50 is not 2.5."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno + first_line - 1}, column {error.colno}"
        raise FedaimError(f"{path}, {place}: is not valid JSON ({error.msg}). Correct it there.") from None
    except RecursionError:
        raise FedaimError(f"{path}: is nested hundreds of levels deep. Is it an annotation file?") from None
    except ValueError:
        raise FedaimError(f"{path}: holds a number with thousands of digits. Remove it.") from None


def _collapse_answer(record: dict[str, Any]) -> Any:
    """VQA v2 has millions of one-answer objects; kept whole they would take gigabytes."""
    if "answer_confidence" in record and len(record) <= 3 and type(answer := record.get("answer")) is str:
        return sys.intern(answer)
    return record


_DECODER = json.JSONDecoder(object_hook=_collapse_answer, parse_float=str, strict=False)
