"""Multiple-choice questions whose answer is a position or a letter among their choices."""

import ast
import re
from contextlib import suppress
from typing import Any

from fedaim.data.annotations.cells import BadCell, as_texts
from fedaim.data.annotations.columns import Row, Schema
from fedaim.errors import FedaimError

_LETTER = re.compile(r"\(?([A-Za-z])[).]?")
_MARKED = re.compile(r"\(?([A-Za-z])[:.)]\s*(.+)")  # "B: green"
_AS_THEY_STAND = 'To keep them as they stand, set columns = { choices = "" }.'


def with_choices_made(rows: list[Row], schema: Schema) -> list[Row]:
    """One file points into its choices or does not: "2" may be the third choice, the second, or a count."""
    is_given = bool(schema.given.get("choices"))
    name, asked = "choices" if is_given else "maybe_choices", []
    for place, fields in rows:
        if name in fields and "left_out" not in fields:
            try:
                asked.append((place, fields, as_texts(fields.get("answer")), _choices(fields[name])))
            except BadCell as error:
                if is_given:
                    raise FedaimError(f"{schema.path}, {place}: {error}.") from None
    if not is_given:
        asked = [one for one in asked if len(one[2]) == 1 and len(one[3]) > 1]
        spelt = sum(answers[0] in choices and not _is_pointer(answers[0]) for _, _, answers, choices in asked)
        asked = [one for one in asked if _is_pointer(one[2][0])]
        if sum(answers[0] not in choices for _, _, answers, choices in asked) <= spelt / 10:
            return rows
    header = asked[0][1]["headers"][name] if asked else ""
    family = re.sub(r"[ ._]*[Aa01]$", "*", header)
    setting = f'columns = {{ choices = "{family}" }}'
    if not is_given and schema.may_lack_columns:  # the predictions that are scored against it may be letters too
        schema.note(f"its answers look like letters or positions, and are read as they stand. Or set {setting}.")
        return rows
    first = _first_number([(a, len(choices)) for _, _, answers, choices in asked for a in answers], header, schema)
    if first is None:
        raise FedaimError(
            f"{schema.path}: its answers look like positions among its choices, which may count from 0 or from 1. "
            f"If from 0, set {setting}; if from 1, write letters. {_AS_THEY_STAND}"
        )
    for place, fields, answers, choices in asked:
        positions = [_position(answer, first) for answer in answers]
        for answer, position in zip(answers, positions, strict=True):
            if not (0 <= position < len(choices) and choices[position]):
                raise FedaimError(
                    f"{schema.path}, {place}: its answer '{answer}' is not a letter or a position from {first} in its "
                    f"{len(choices)} choices. Correct such answers. {_AS_THEY_STAND}"
                )
        fields["answer"] = [choices[position] for position in positions]
    if not is_given:
        counted = f" from {first}" * any(answers[0].isdecimal() for _, _, answers, _ in asked)
        schema.note(
            f"its answers look like letters or positions{counted}, so each is read as that one of its choices "
            f"('{header}'). {_AS_THEY_STAND}"
        )
    return rows


def _first_number(answers: list[tuple[str, int]], header: str, schema: Schema) -> int | None:
    """What positions count from: by the answers, else by the site's other files, else by the first choice's header."""
    numbers = [(int(answer), count) for answer, count in answers if _is_pointer(answer) and answer.isdecimal()]
    is_numbered = header[-1:] in ("0", "1")
    if not numbers or (schema.given.get("choices") and not is_numbered):
        return 0
    if any(number == 0 for number, _ in numbers):
        schema.findings.first_choice = 0
    elif any(number == count for number, count in numbers):
        schema.findings.first_choice = 1
    elif schema.findings.first_choice is None and is_numbered:
        return int(header[-1])
    return schema.findings.first_choice


def _is_pointer(answer: str) -> bool:
    return _position(answer, 0) >= 0


def _position(answer: str, first: int) -> int:
    if re.fullmatch(r"[0-9]{1,3}", answer):
        return int(answer) - first
    return ord(letter[1].upper()) - ord("A") if (letter := _LETTER.fullmatch(answer)) else -1


def _choices(cell: Any) -> list[str]:
    """An empty one keeps its place. Letters that they all start with, in order, are no part of them."""
    if isinstance(cell, str) and cell.lstrip().startswith("{"):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError):
            cell = ast.literal_eval(cell.strip())
    if isinstance(cell, dict):
        cell = [cell[key] for key in sorted(cell, key=str)]
    texts = ["".join(as_texts([one])) for one in cell] if isinstance(cell, list) else as_texts(cell)
    while texts and not texts[-1]:
        texts.pop()
    marked = [match for text in texts if (match := _MARKED.fullmatch(text))]
    is_marked = [_position(match[1], 0) for match in marked] == list(range(len(texts)))
    return [match[2] for match in marked] if is_marked else texts
