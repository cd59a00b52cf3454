"""Multiple-choice questions whose answer is a position or a letter in a list of choices."""

import re
from typing import Any

from fedaim.data.annotations.cells import BadCell, as_texts


def _position(answer: str) -> int | None:
    if re.fullmatch(r"[0-9]{1,3}", answer):
        return int(answer)
    return ord(letter[1].upper()) - ord("A") if (letter := re.fullmatch(r"\(?([A-Za-z])\)?", answer)) else None


def chosen(answers: list[str], choices: Any) -> list[str]:
    texts, found = as_texts(choices), []
    for answer in answers:
        if (position := _position(answer)) is None or position >= len(texts):
            raise BadCell(f"its answer '{answer}' is not a letter or a position from 0 in its {len(texts)} choices")
        found.append(texts[position])
    return found


def looks_chosen(answers: list[str], choices: Any) -> bool:
    if len(answers) != 1 or _position(answers[0]) is None:
        return False
    try:
        texts = as_texts(choices)
    except BadCell:
        return False
    return len(texts) > 1 and answers[0] not in texts
