"""Reads what a row says about itself: its split in a column that is not named so, and whether it was rejected."""

from typing import Any

from fedaim.data.annotations.cells import BadCell
from fedaim.data.split_names import split_named

_TRUE, _FALSE = ("true", "1", "1.0", "yes"), ("false", "0", "0.0", "no")


def is_flagged(flags: Any) -> bool:
    return any(str(flag).strip().lower() in _TRUE for flag in (flags if type(flags) is list else [flags]))


def is_denied(flag: Any) -> bool:
    return _word(flag) in (*_FALSE, "-1")


def is_true_or_false(flag: Any) -> bool:
    return _word(flag) in ("true", "false")


def _word(flag: Any) -> str:
    return str(flag[0] if type(flag) is list and len(flag) == 1 else flag).strip().lower()


class DoubtfulSplits:
    """A column such as `set` or `subset` may hold splits, or something else altogether. It may not hold both."""

    def __init__(self) -> None:
        self._seen: dict[bool, str] = {}

    def split(self, fields: dict[str, Any]) -> str:
        value = fields.get("maybe_split")
        if not isinstance(value, str) or not value.strip():
            return _flagged_split(fields)
        self._seen[bool(split_named(value))] = value
        if len(self._seen) > 1:
            raise BadCell(
                f"one column holds the split '{self._seen[True]}', and '{self._seen[False]}', which is none. "
                'Write train, val or test, or set columns = { split = "" }'
            )
        return split_named(value) or _flagged_split(fields)


def _flagged_split(fields: dict[str, Any]) -> str:
    if "is_test" in fields and is_flagged(fields["is_test"]):
        return "test"
    if "is_val" in fields and is_flagged(fields["is_val"]):
        return "val"
    return "test" if "is_train" in fields and str(fields["is_train"]).strip().lower() in _FALSE else ""
