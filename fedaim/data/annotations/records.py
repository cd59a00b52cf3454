"""Rows from JSON-like objects, whose keys may differ from one to the next and whose fields may be nested."""

from collections.abc import Iterable, Iterator
from typing import Any

from fedaim.data.annotations import conversations, label_studio
from fedaim.data.annotations.cells import TEXT_KEYS, BadCell
from fedaim.data.annotations.columns import Layout, Row, Schema, fold
from fedaim.errors import FedaimError

Record = dict[str, Any]
_DEEPEST = 8  # levels that are searched for a field


class Records:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self._main = "question" if schema.task == "vqa" else "caption"
        self._paths = {name: path for name, path in schema.given.items() if isinstance(path, str) and "." in path}

    def listed(self, records: Any, kind: str = "item") -> Iterator[Row]:
        if not isinstance(records, list):
            raise FedaimError(f"{self.schema.path}: expected a list of {kind}s. Is it an annotation file?")
        return self.placed((f"{kind} {n}", record) for n, record in enumerate(records, 1))

    def placed(self, records: Iterable[tuple[str, Any]]) -> Iterator[Row]:
        for place, record in records:
            for fields in self.fields(place, record):
                yield place, fields

    def fields(self, place: str, record: Any) -> list[Record]:
        """Those of each row that one record holds."""
        if isinstance(record, list) and self.schema.given:  # to be read by position
            record = {f"column {n}": value for n, value in enumerate(record, 1)}
        if not isinstance(record, dict):
            raise FedaimError(f'{self.schema.path}, {place}: expected an object such as {{"image": ...}}.')
        try:
            if not self._paths and not any(map(_is_nested, record.values())):
                return self._side_by_side(self._pick(record, place))
            return self._unnested(record, place)
        except BadCell as error:
            raise FedaimError(f"{self.schema.path}, {place}: {error}.") from None

    def _unnested(self, record: Record, place: str) -> list[Record]:
        if self._main not in self.schema.given and (turns := conversations.turns_in(record)):
            fields = self._pick(_flat(record), place)
            if fold(fields["headers"].get("answer")) == "label" and "keep" not in self.schema.given:
                fields |= {"label": fields["answer"], "headers": {"label": fields["headers"]["answer"]}}
            return conversations.rows(turns, fields, self.schema.task)
        if label_studio.is_task(record) and not self._paths:
            return [self._pick(flat, place) for flat in label_studio.records(record, self.schema)]
        return [row for flat in self._spread(_flat(record), place, _DEEPEST) for row in self._side_by_side(flat)]

    def _spread(self, flat: Record, place: str, depth: int) -> list[Record]:
        """An image's record may hold a list of objects, one for each question or caption."""
        for name, path in self._paths.items():
            if path not in flat and (value := _follow(flat, path, name in ("caption", "answer"))) is not None:
                flat = {**flat, path: value}
        fields = self._pick(flat, place)
        text = fields.get(self._main)
        if depth and (text is None or (self._main == "question" and _are_objects(text))):
            for key in (key for key, value in flat.items() if _are_objects(value)):
                rest = {other: value for other, value in flat.items() if other != key}
                children = [{**rest, **_flat(item, f"{key}.")} for item in flat[key] if isinstance(item, dict)]
                if self._leads_to_text(children[0], flat[key][0], place):
                    rows = [row for child in children for row in self._spread(child, place, depth - 1)]
                    if any(row.get(self._main) is not None for row in rows):
                        return rows
        return [fields]

    def _leads_to_text(self, child: Record, item: Record, place: str) -> bool:
        return self._main in self._layout(child, place).positions or any(map(_are_objects, item.values()))

    def _side_by_side(self, fields: Record) -> list[Record]:
        """A list of questions beside a list of their answers."""
        questions, answers = fields.get("question"), fields.get("answer")
        if not isinstance(questions, list):
            return [fields]
        if "answer" in fields and not (isinstance(answers, list) and len(answers) == len(questions)):
            raise BadCell(f"has {len(questions)} questions, but not as many answers. Give each question one")
        rest = {name: value for name, value in fields.items() if name != "question_id"}
        rows = [{**rest, "question": question} for question in questions]
        for row, answer in zip(rows, answers or (), strict=False):
            row["answer"] = answer if isinstance(answer, list) else [answer]
        return rows

    def _pick(self, record: Record, place: str) -> Record:
        layout = self._layout(record, place)
        fields = layout.pick(list(record.values()))
        for name in layout.singular:
            if isinstance(fields[name], str):  # this format has real lists, so "[2001, 2003]" is one text
                fields[name] = [fields[name]]
        if self._main == "question" and not fields.keys() & {"question", "answer"} and [] in record.values():
            fields["question"] = None  # its list of questions is empty
        return fields

    def _layout(self, record: Record, place: str) -> Layout:
        keys = tuple(record)
        if keys not in self._layouts:
            if len(self._layouts) > 1000:
                self._layouts.clear()
            self._layouts[keys] = self.schema.layout(keys, place)
        return self._layouts[keys]


def _are_objects(value: Any) -> bool:
    return type(value) is list and bool(value) and type(value[0]) is dict


def _is_nested(value: Any) -> bool:
    return type(value) is dict or _are_objects(value)


def _flat(record: Record, prefix: str = "", depth: int = _DEEPEST) -> Record:
    """{"a": {"b": 1}} becomes {"a.b": 1}. An object that stands for its own text, as {"path": ...} does, stays too."""
    flat = {}
    for key, value in record.items():
        is_object = isinstance(value, dict) and depth > 0
        if not is_object or any(isinstance(value.get(name), str | int | float) for name in TEXT_KEYS):
            flat[f"{prefix}{key}"] = value
        if is_object:
            flat.update(_flat(value, f"{prefix}{key}.", depth - 1))
    return flat


def _follow(value: Any, path: str, may_be_several: bool) -> Any:
    """The value at a path such as "notes.0.text". Without the number, that of every item in the list."""
    if not path:
        return value
    step, _, rest = path.partition(".")
    if isinstance(value, list) and step.isdecimal() and len(step) < 9:
        return _follow(value[int(step)], rest, may_be_several) if int(step) < len(value) else None
    if isinstance(value, list) and may_be_several:
        found = [_follow(item, path, True) for item in value if isinstance(item, dict)]
        return [
            one for item in found if item is not None for one in (item if isinstance(item, list) else [item])
        ] or None
    steps = path.split(".")
    for key in value if isinstance(value, dict) else ():
        length = key.count(".") + 1  # a flattened key covers several steps
        if fold(key) == fold("".join(steps[:length])):
            return _follow(value[key], ".".join(steps[length:]), may_be_several)
    return None
