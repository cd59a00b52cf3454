"""Joins tables that each hold a part of a sample: reports and their images, or questions and their answers."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from fedaim.data.annotations.cells import BadCell, as_names, as_texts
from fedaim.data.annotations.columns import Row, Schema, agreed_columns
from fedaim.data.annotations.headers import KEY_HEADER, PATIENT_HEADER, VISIT_HEADER, fold
from fedaim.data.images.files import without_suffix
from fedaim.errors import FedaimError

Fields = dict[str, Any]
_NAMING = ("image", "image_id", "question_id", "key")  # fields that may be keys
_FROM_OTHERS = "split named_split group maybe_split is_train is_val is_test folder start end duration span".split()
_NUMBER = re.compile(r"[A-Za-z]?0*([0-9]+)")
UNLISTED = {"image": None, "image_id": None, "no_image": "has an image id that the list of images lacks"}


@lru_cache(maxsize=10_000)
def _fold(header: str) -> str:
    """As keys, `study`, `study_id` and "Study No." are one."""
    return re.sub(r"^(study|accession|exam|case|patient|subject)(id|number|no|num|nr)$", r"\1", fold(header))


def spell_their_ids(images: Iterable[tuple[object, object]]) -> bool:
    """Whether each file's name ends in its id, as COCO's do. Only then does an id alone find the right file."""
    stems = ((str(key), without_suffix(str(name))) for key, name in images if name)
    return all(stem.endswith(key) and not stem.removesuffix(key).rstrip("0")[-1:].isdecimal() for key, stem in stems)


@dataclass
class Table:
    path: Path
    name: str  # the file's, or that of a list in it
    rows: list[Row]
    split: str = ""  # that its name gives

    @cached_property
    def fields(self) -> set[str]:
        return {name for _, fields in self.rows if "left_out" not in fields for name in fields}

    @property
    def has_text(self) -> bool:
        return bool(self.fields & {"caption", "question"})

    @property
    def keys(self) -> dict[str, str]:
        """The columns that could be keys: each folded header, or field, with its header."""
        found: dict[str, str] = {}
        for _, fields in self.rows[:100]:
            found |= {_fold(h): h for h in fields.get("columns", ()) if KEY_HEADER.fullmatch(_fold(h))}
            headers = fields.get("headers", {})
            found |= {key: headers.get(n, n) for n in _NAMING if n in fields for key in (n, _fold(headers.get(n, n)))}
        return found

    def values(self, key: str) -> set[str]:
        return {_value(fields, key) for _, fields in self.rows} - {""}


def joined(tables: list[Table], schema: Schema) -> list[Table]:
    """Those with text gain what the others hold. A table that stands on its own stays as it is."""
    texts, others = [table for table in tables if table.has_text], [table for table in tables if not table.has_text]
    matched: set[int] = set()  # rows of the others
    for text in texts:
        # Ids often start again in each split.
        waiting = _stacked([other for other in others if not (text.split and other.split) or other.split == text.split])
        while step := next(((one, keys) for one in waiting if (keys := _shared_keys(text, one[0]))), None):
            waiting.remove(step[0])
            _join(text, *step[0], step[1], matched, schema)
    return [rest for table in tables for rest in ([table] if table.has_text else _unmatched(table, matched, schema))]


def _stacked(tables: list[Table]) -> list[tuple[Table, list[Table]]]:
    """Tables with the same columns are parts of one. Those that name images come first."""
    alike = defaultdict(list)
    for table in sorted(tables, key=lambda table: "image" not in table.fields):
        alike[frozenset(table.fields | table.keys.keys())].append(table)
    for parts in (parts for parts in alike.values() if len({part.split for part in parts}) > 1):
        for part in parts:
            for _, fields in part.rows:
                fields.setdefault("named_split", part.split)
    whole = (Table(ps[0].path, ps[0].name, [row for part in ps for row in part.rows]) for ps in alike.values())
    return list(zip(whole, alike.values(), strict=True))


def _shared_keys(text: Table, other: Table) -> list[tuple[str, str]]:
    """Pairs of a key of `text` and one of `other`. All must agree, so a patient's studies stay apart."""
    ours, theirs = text.keys, other.keys
    if "key" in ours and "key" in theirs:
        return [("key", "key")]
    if "answer" in other.fields and "question_id" in ours and "question_id" in theirs:
        return []  # rows with one id make one sample anyway
    if "image" in ours and "image" in theirs:
        if text.values("image") & other.values("image"):
            return [("image", "image")]
        # Or else it is a report's own name, or the column describes and names nothing.
        if "key" not in ours and not all(" " in name for name in text.values("image")):
            return []
    shared = [key for key in ours if key in theirs and key not in ("id", "image")]
    if "answer" in other.fields and "id" in ours and "question_id" in theirs:
        return [("id", "question_id")]
    if "id" in theirs and "answer" not in other.fields:
        ids = {key: fold(header) for key, header in ours.items() if key != "id" and fold(header).endswith("id")}
        named = (key for key, header in ids.items() if header[:-2][:4] in fold(other.name))
        pointers = [key for key in ("image_id", *named) if key in ours and key not in theirs]
        if pointers and all(PATIENT_HEADER.fullmatch(key) for key in shared):
            return [(pointers[0], "id")]
    if "answer" in other.fields and "id" in ours and "id" in theirs:
        shared.append("id")
    return [(key, key) for key in shared or {"id"} & ours.keys() & theirs.keys()]


def _value(fields: Fields, key: str) -> str:
    if key not in _NAMING:
        for header, value in fields.get("columns", {}).items():
            if _fold(header) == key:
                return value.removesuffix(".0")
        key = next((name for name, header in fields.get("headers", {}).items() if _fold(header) == key), "")
    try:
        return next(iter(as_names(fields.get(key))), "").removesuffix(".0")
    except BadCell:
        return ""


def _key_of(text: Table, other: Table, ours: str, theirs: str) -> Callable[[str], str]:
    """Beside a table of plain numbers, "s50" and "050" are 50, unless that makes two keys of one table alike."""
    sides = text.values(ours), other.values(theirs)

    def bare(value: str) -> str:
        return match[1] if (match := _NUMBER.fullmatch(value)) else value

    has_plain_numbers = any(all(map(str.isdecimal, side)) for side in sides)
    is_safe = has_plain_numbers and all(len({*map(bare, side)}) == len(side) for side in sides)
    return bare if is_safe else str


def _visit(fields: Fields) -> tuple[str, ...]:
    return tuple(value for header, value in fields.get("columns", {}).items() if VISIT_HEADER.fullmatch(_fold(header)))


def _join(
    text: Table, other: Table, parts: list[Table], keys: list[tuple[str, str]], matched: set[int], schema: Schema
) -> None:
    index, spelt = defaultdict(list), [(*pair, _key_of(text, other, *pair)) for pair in keys]
    for _, fields in other.rows:
        if "left_out" not in fields and all(key := tuple(as_key(_value(fields, at)) for _, at, as_key in spelt)):
            index[key].append(fields)
    on = " and ".join(dict.fromkeys(f"'{text.keys[ours]}'" for ours, _ in keys))
    by_image = keys[0][0] == "image"
    listed = ((_value(fields, keys[0][1]), _value(fields, "image")) for _, fields in other.rows)
    is_needed = "image" in other.fields and not by_image and not ("image_id" in text.fields and spell_their_ids(listed))
    by_patient = all(PATIENT_HEADER.fullmatch(_fold(text.keys[ours])) for ours, _ in keys)
    rows, firsts, is_used = [], dict[tuple[str, ...], Fields](), False
    for place, fields in text.rows:
        found = index.get(key := tuple(as_key(_value(fields, at)) for at, _, as_key in spelt), [])
        matched.update(map(id, found))
        is_used, first = is_used or bool(found), firsts.setdefault(key, fields)
        try:
            own = _merged(fields, found, by_image) if "left_out" not in fields else fields
        except BadCell as error:
            raise FedaimError(f"{text.path}, {place}: in {other.name}, its {on} {error}.") from None
        if is_needed and not found:
            own = {**own, **UNLISTED, "no_image": f"has no image: no row of {other.name} has its {on}"}
        elif "answer" in other.fields and not found:
            own = {"answer": [], **own}
        gives_images = bool(found) and "image" in other.fields and not by_image and not schema.given.get("key")
        is_study = gives_images and len(found) > 1 and len(own.get("image") or ()) > 1
        is_doubtful = first.get("caption") != fields.get("caption") or (by_patient and schema.task == "vqa")
        has_visits = gives_images and by_patient and (_visit(first) != _visit(fields) or len({*map(_visit, found)}) > 1)
        if has_visits or (is_study and (is_doubtful or keys[0] == ("image_id", "id"))):
            raise FedaimError(
                f"{text.path}, {place}: shares its {on} with images in {other.name} that need not all "
                "be its own. Add a column that tells them apart or, if they are, name the key in `columns`: "
                f'{{ key = "{text.keys[keys[0][0]]}" }}.'
            )
        rows.append((place, own))
    if is_needed and not is_used:
        raise FedaimError(
            f"{text.path}: no row of {other.name} has the {on} of any of its rows. Spell them alike, or name "
            'another column that they share, as in columns = { key = "study" }.'
        )
    text.rows = rows
    vars(text).pop("fields", None)
    schema.findings.joined |= {text.path, *(part.path for part in parts)}
    if keys[0][0] != "key":
        note = f"{text.path}: is joined with {other.name} on {on}. `columns` can name another `key`."
        schema.findings.notes[note] = None


def _merged(fields: Fields, found: Sequence[Fields], by_image: bool) -> Fields:
    """Several images under one key are one sample, in the order of their rows."""
    if not found:
        return fields
    own, columns = dict(fields), found[0].get("columns", {})
    if not by_image and (images := [name for one in found for name in as_names(one.get("image"))]):
        own["image"] = list(dict.fromkeys(images))
    if any("answer" in one for one in found):
        own["answer"] = [answer for one in (fields, *found) for answer in as_texts(one.get("answer"))]
    for name in _FROM_OTHERS:
        values = {str(one[name]): one[name] for one in (fields, *found) if one.get(name) not in (None, "")}
        if len(values) > 1 and name in ("split", "group"):
            raise BadCell(f"has more than one {name}: {', '.join(sorted(values))}. Correct that")
        own |= {name: next(iter(values.values()))} if values else {}
    for one in found[1:]:
        columns = agreed_columns(columns, one.get("columns", {}))
    return own | {"columns": {**columns, **fields.get("columns", {})}}


def _unmatched(table: Table, matched: set[int], schema: Schema) -> Iterator[Table]:
    if table.path in schema.findings.joined and any(id(fields) in matched for _, fields in table.rows):
        left_out = {"left_out": "goes with no text"}
        rest = [(place, fields) for place, fields in table.rows if id(fields) not in matched]
        yield Table(table.path, table.name, [(at, fields if "left_out" in fields else left_out) for at, fields in rest])
    elif table.fields & {"image", "image_id", "question_id"} or not table.fields:
        yield table
    else:
        raise FedaimError(
            f"{table.path}: names no images, and none of its rows shares a key with a table of texts. "
            'Name the column that they share, as in columns = { key = "study" }.'
        )
