"""Rows that are about a part of a video."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from fedaim.data.annotations.cells import BadCell, as_names
from fedaim.data.images.files import VIDEO_SUFFIXES, has_image_suffix
from fedaim.data.images.several import segment_name

_TIME = re.compile(r"(?:(?:(\d{1,3}):)?(\d{1,4}):)?(\d{1,6}(?:[.,]\d+)?) ?s?")


def by_segment(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """One row for each start and end. Where the image is no video, such columns mean something else."""
    spans = _spans(fields)
    names = as_names(fields.get("image")) or as_names(fields.get("image_id")) if spans else []
    is_video = len(names) == 1 and names[0].lower().endswith(VIDEO_SUFFIXES)
    times = [(_seconds(start), _seconds(end)) for start, end in spans]
    are_sound = all(0 <= start < end for start, end in times)
    if not (is_video or (len(names) == 1 and are_sound and not has_image_suffix(names[0]))):
        yield fields
        return
    texts = fields.get("caption")
    if not are_sound or (len(times) > 1 and not (isinstance(texts, list) and len(texts) == len(times))):
        raise BadCell(
            "needs a start and a later end for each text, in seconds or as 1:02:03.5. Correct them or, to use "
            'whole videos, set columns = { start = "" }'
        )
    for number, (start, end) in enumerate(times):
        own = {"caption": [texts[number]]} if isinstance(texts, list) and len(times) > 1 else {}
        yield {**fields, **own, "image": segment_name(names[0], start, end), "image_id": None}


def _spans(fields: dict[str, Any]) -> list[list[Any]]:
    if "start" in fields and "end" in fields:
        pair = [fields["start"], fields["end"]]
        return [pair] if any(time not in (None, "") for time in pair) else []
    if fields.get("start") not in (None, ""):
        start, length = _seconds(fields["start"]), _seconds(fields.get("duration"))
        return [[fields["start"], f"{start + length:.3f}" if length > 0 else None]]
    value = fields.get("span")
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    pairs = value if isinstance(value, list) and value and isinstance(value[0], list) else [value]
    return pairs if all(isinstance(pair, list) and len(pair) == 2 for pair in pairs) else []  # type: ignore[return-value]


def _seconds(value: Any) -> float:
    """Below 0 if it is no time."""
    text = str(value).strip()  # a spreadsheet's times are objects
    if not (match := _TIME.fullmatch(text)):
        return -1
    return 3600 * int(match[1] or 0) + 60 * int(match[2] or 0) + float(match[3].replace(",", "."))
