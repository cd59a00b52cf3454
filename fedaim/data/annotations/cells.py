"""Turns a value from any format into text, without changing what it says."""

import ast
import datetime
import json
import math
import re
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any

from fedaim.data.limits import MAX_TEXT_LENGTH

TEXT_KEYS = ("answer", "raw", "caption", "text", "path")
_LIST = re.compile(r"""\[\s*(['"{\d].*)?\]""", re.DOTALL)
_PLAIN_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")
_SURROGATE = re.compile("[\ud800-\udfff]")


class BadCell(ValueError):
    """The reader adds the file and the place."""


def as_text(value: Any) -> str:
    if value is None:
        return ""
    if type(value) is not str:
        value = _spell(value)
    if len(value) > MAX_TEXT_LENGTH:
        raise BadCell(f"holds a text of over {MAX_TEXT_LENGTH:,} characters. Shorten it")
    if not value.isascii() and _SURROGATE.search(value):
        raise BadCell("holds half of a Unicode surrogate pair. Remove it")
    return value.strip()


def _spell(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return str(value).removesuffix(".0")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        raise BadCell(f"holds the date or time {value}, so its wording is lost. Format the column as text")
    if isinstance(value, dict):
        for key in TEXT_KEYS:
            if isinstance(value.get(key), str | int | float):
                return _spell(value[key])
    if isinstance(value, str):
        return value
    if isinstance(value, dict) and value:
        key = next(iter(value))
        raise BadCell(f"holds an object where text belongs. Give its text's path in `columns`, such as 'name.{key}'")
    raise BadCell(f"holds a {type(value).__name__} where text belongs. Write it as text")


def as_texts(value: Any) -> list[str]:
    """One text, a list of them, or a list that a data frame wrote into one cell."""
    if isinstance(value, str) and "[" in value and _LIST.fullmatch(as_text(value)):
        try:
            with warnings.catch_warnings(action="ignore"):
                # NumPy prints no commas between items, and Python would join them into one.
                value = ast.literal_eval(re.sub(r"""(?<!\\)(['"])\s+(['"])""", r"\1, \2", value.strip()))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            pass
    elif isinstance(value, str) and value.startswith('{"text":'):  # Label Studio's CSV, for several texts
        with suppress(ValueError, RecursionError):
            value = json.loads(value)["text"]
    items = value if isinstance(value, list) else [value]
    if dict in map(type, items):  # Label Studio's, for several annotations with several texts each
        items = [text for item in items for text in _listed_texts(item)]
    return [text for item in items if (text := _one_line(item if type(item) is str else _spell(item)))]


def _listed_texts(item: Any) -> list[Any]:
    return item["text"] if isinstance(item, dict) and isinstance(item.get("text"), list) else [item]


@lru_cache(maxsize=50_000)  # the same few answers recur millions of times
def _one_line(text: str) -> str:
    """Line breaks and runs of spaces inside a text mean nothing to a model or a scorer."""
    return " ".join(as_text(text).split())


def as_id(value: Any) -> int | str:
    """42 and "42" are the same id; "042" is another."""
    if type(value) is int and 0 <= value < 10**18:
        return value
    text = as_text(value)
    return int(text) if text and _PLAIN_NUMBER.fullmatch(text) else text


def as_names(value: Any) -> list[str]:
    """The images that a cell names, with forward slashes. "[1].jpg" is a name, and "['a.jpg']" a list of one."""
    if type(value) is str and not value.startswith("["):
        return [name.replace("\\", "/")] if (name := as_text(value)) else []
    is_list = isinstance(value, list) or (isinstance(value, str) and value.startswith(("['", '["')))
    names = as_texts(value) if is_list and isinstance(value, str) else map(as_text, value if is_list else [value])
    return [name.replace("\\", "/") for name in names if name]
