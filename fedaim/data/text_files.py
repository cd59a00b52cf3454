"""Opens annotation files as bytes, text and JSON, within the limits."""

import json
import sys
from pathlib import Path
from typing import Any

from fedaim.data.limits import MAX_FILE_BYTES
from fedaim.errors import FedaimError


def check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise FedaimError(
            f"{path}: holds more than {MAX_FILE_BYTES // 10**6:,} MB of data. Split it and list the parts."
        )


def read_bytes(path: Path, count: int = -1) -> bytes:
    try:
        check_size(path, path.stat().st_size)
        if not path.is_file():
            raise FedaimError(f"{path}: is not a file. Check the path.")
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise FedaimError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None


def read_text(path: Path, encoding: str = "utf-8") -> str:
    fix = 'Save it as UTF-8, or name its encoding in the `encoding` setting, such as "cp1252" or "utf-16".'
    try:
        text = read_bytes(path).decode(encoding).removeprefix("\ufeff")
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
        return json.loads(text, object_hook=_collapse_answer, parse_float=str, strict=False)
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
