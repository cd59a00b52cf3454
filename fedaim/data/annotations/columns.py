"""Works out which header or JSON key holds what."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from fedaim.data.annotations.cells import BadCell, as_texts
from fedaim.data.annotations.headers import (
    KEY_HEADER,
    OTHER_TEXT_HEADER,
    PREDICTION_HEADERS,
    RARER_HEADERS,
    RIGHT_CHOICE_HEADERS,
    UNREAD_HEADERS,
    USUAL_HEADERS,
    VAGUE_HEADERS,
    choice_columns,
    fold,
)
from fedaim.data.limits import MAX_COLUMNS
from fedaim.data.reading import Reading
from fedaim.data.samples import LIST_MARK, examples
from fedaim.errors import FedaimError
from fedaim.settings.base import Task
from fedaim.settings.data import Columns

# A place in a file, such as "line 7", and the values there by field. Beside the fields below, a row may have:
#   columns      its other columns
#   headers      the header of each field
#   listing      it only lists an image, whose text is in other rows
#   named_split  the split that the name of its file or folder gives
#   part         the part of the file in which its id is unique
#   left_out     why it is left out on purpose; with is_file, the place is a file of its own
#   if_no_image, no_image, if_empty   what to say if it has no image, on purpose or not, or no text
Row = tuple[str, dict[str, Any]]

# These may fill several columns: caption_1, caption_2 and so on.
REPEATABLE = ("caption", "answer")
_TEXTS = ("caption", "question", "answer", "context")
_CHOICES = ("choices", "maybe_choices")
_ABOUT_A_ROW = (
    "maybe_split is_train is_val is_test group rejected keep label key folder start end duration span".split()
)
_ABOUT_A_QUESTION = ("context", "history", *_CHOICES)
TASK_FIELDS: dict[Task, tuple[str, ...]] = {
    "captioning": ("image", "image_id", "caption", "split", *_ABOUT_A_ROW),
    "vqa": (
        "image",
        "image_id",
        "answer",
        "question",
        "question_id",
        "answer_type",
        "split",
        *_ABOUT_A_ROW,
        *_ABOUT_A_QUESTION,
    ),
}
# Where the user has named a field, or said that there is none, these are not looked for.
_GUESSES_AT = {
    **dict.fromkeys(("maybe_split", "is_train", "is_val", "is_test"), "split"),
    **{"maybe_choices": "choices", "label": "keep", "span": "start", "duration": "end"},
}
_SHOWN_TOO = ("group", "maybe_split", "label", "key", "folder", "duration")  # among the columns that break a score down
_MOST_LISTED = 20  # items in such a column's cell
TEXT_FIELD: dict[Task, str] = {"captioning": "caption", "vqa": "answer"}


@dataclass
class Findings:
    """What reading a site's files has shown so far."""

    notes: dict[str, None] = field(default_factory=dict)
    columns: set[str] = field(default_factory=set)  # the fields that were found under a header that the user gave
    splits: set[str] = field(default_factory=set)  # that files give themselves, in a header, a folder or a column
    joined: set[Path] = field(default_factory=set)  # the files that took part in a join
    first_choice: int | None = None  # what the positions of choices count from


@dataclass(frozen=True)
class Schema:
    """The fields to look for in one file."""

    path: Path
    task: Task
    columns: Columns
    findings: Findings = field(default_factory=Findings)
    reading: Reading = field(default_factory=Reading)
    is_results: bool = False
    may_lack_columns: bool = False  # the usual headers stand in for given ones that this file lacks
    is_one_of_several: bool = False  # so it may hold only a part of each sample, and a key
    join_lines: bool | None = None

    @cached_property
    def given(self) -> dict[str, str | int]:
        return {name: header for name, header in self.columns if header is not None and name in TASK_FIELDS[self.task]}

    def note(self, text: str) -> None:
        self.findings.notes[f"{self.path}: {text}"] = None

    def note_passed_over(self, name: str, taken: object, others: Sequence[object]) -> None:
        listed = ", ".join(f"'{other}'" for other in others)
        self.note(
            f"took '{taken}' as the {name}, and passed over {listed}. To choose, set columns = "
            f'{{ {name} = "{others[0]}" }}' + ("." if name == "answer" else f', or "{taken} + {others[0]}" for both.')
        )

    def match(self, headers: Sequence[object]) -> dict[str, list[int]]:
        """The positions in `headers` of each field that is there."""
        names = [str(header) for header in headers[:MAX_COLUMNS]]
        folded = [fold(name) for name in names]
        ends = [fold(name.rpartition(".")[2]) if "." in name else "" for name in names]  # of nested fields
        found = {name: at for name in self.given if (at := self._given_positions(name, folded, ends))}
        self.findings.columns.update(found)
        free = [
            name
            for name in TASK_FIELDS[self.task]
            if name not in self.given or (self.may_lack_columns and self.given[name] and name not in found)
        ]
        searches = [(USUAL_HEADERS, folded), (RARER_HEADERS, folded), (USUAL_HEADERS, ends), (RARER_HEADERS, ends)]
        for table, candidates in searches:
            for name in free:
                is_first_choice = table is USUAL_HEADERS and candidates is folded
                if name in found or (not is_first_choice and self._needless(name, found)):
                    continue
                taken = {i for positions in found.values() for i in positions}
                spare = ["" if i in taken else candidate for i, candidate in enumerate(candidates)]
                own = self.reading.headers if name == "caption" else ()
                if positions := self._first_of(name, list(own) or table.get(name, []), spare):
                    found[name] = positions
        self._second_thoughts(found, folded)
        if self.is_results and "id" in folded and not found.keys() & {"image", "image_id", "question_id"}:
            found["question_id" if self.task == "vqa" else "image_id"] = [folded.index("id")]
        return found

    def _second_thoughts(self, found: dict[str, list[int]], folded: list[str]) -> None:
        is_vague = "caption" in found and "caption" not in self.given and folded[found["caption"][0]] in VAGUE_HEADERS
        if is_vague and (findings := self._first_of("caption", ["report", "findings", "impression"], folded)):
            found["caption"] = findings
        if "answer" in found and "choices" not in self.given and "maybe_choices" not in found:
            found |= {"maybe_choices": positions} if (positions := choice_columns(folded)) else {}

    def _needless(self, name: str, found: Mapping[str, list[int]]) -> bool:
        if name in ("image", "image_id"):
            return "image" in found or "image_id" in found
        return _GUESSES_AT.get(name) in found or _GUESSES_AT.get(name) in self.given

    def _first_of(self, name: str, wanted: list[str], folded: list[str]) -> list[int]:
        if name == "rejected":
            return [i for i, header in enumerate(folded) if header in wanted]
        if self.is_results and name in REPEATABLE:
            wanted = [*PREDICTION_HEADERS, *wanted, "text"]
        stems = [header.rstrip("0123456789") for header in folded] if name in REPEATABLE else folded
        for header in wanted:
            if positions := [i for i, stem in enumerate(stems) if header in (stem, folded[i])]:
                return positions
        return []

    def _given_positions(self, name: str, folded: list[str], ends: list[str]) -> list[int]:
        header, wanted = self.given[name], fold(self.given[name])
        if not (wanted or header == "*") or (self.may_lack_columns and self._is_for_the_other_file(name, folded)):
            return []
        if isinstance(header, str):
            stems = [text.rstrip("0123456789") for text in folded] if name in REPEATABLE else folded
            positions = [i for i, stem in enumerate(stems) if wanted in (stem, folded[i])]
            if name == "choices" and not positions and (family := choice_columns(folded, wanted)):
                return family
            if "+" in header and not positions:
                parts = [fold(part) for part in header.split("+")]
                return [folded.index(part) for part in parts] if set(parts) <= set(folded) else []
            if header.endswith("*"):
                return [i for i in positions if folded[i] != wanted]
            if positions := positions or [i for i, end in enumerate(ends) if end == wanted]:
                return positions
        is_position = str(header).isdecimal() and len(str(header)) < 5
        return [int(header) - 1] if is_position and 0 < int(header) <= len(folded) else []

    def _is_for_the_other_file(self, name: str, folded: list[str]) -> bool:
        """A file may hold both references and predictions. Read as both, one column would score 100."""
        is_prediction = fold(self.given[name]) in PREDICTION_HEADERS or "pred" in fold(self.given[name])
        if name not in REPEATABLE or is_prediction == self.is_results:
            return False
        return any(header in folded for header in (PREDICTION_HEADERS if self.is_results else USUAL_HEADERS[name]))

    def is_header(self, cells: Sequence[object]) -> bool:
        matched = self.match(cells).keys()
        found = matched - {*_ABOUT_A_ROW, *_ABOUT_A_QUESTION}
        if self.is_one_of_several and (found or matched & {"maybe_split", "group"}) and len(cells) > 1:
            keys = (cell for cell in cells if len(str(cell).split()) < 3 and KEY_HEADER.fullmatch(fold(cell)))
            if "key" in matched or (any(keys) and all(len(str(cell)) < 60 for cell in cells)):
                return True
        return len(found) >= 2 and any(name in found for name in ("image", "image_id", "question_id"))

    def layout(self, headers: Sequence[object], place: str) -> "Layout":
        if len(headers) > MAX_COLUMNS:
            raise FedaimError(f"{self.path}, {place}: has over {MAX_COLUMNS:,} columns. Remove unused ones.")
        found = self.match(headers)
        joined = [name for name in found if "+" in str(self.given.get(name)) and name in _TEXTS]
        for name, positions in found.items():
            if name in joined or name in _CHOICES:
                continue
            first, last = (str(headers[i]) for i in (positions[0], positions[-1]))
            if first.rpartition(".")[0] != last.rpartition(".")[0] and not last.rpartition(".")[2].isdecimal():
                raise FedaimError(f"{self.path}, {place}: the {name} could be '{first}' or '{last}'. Set `columns`.")
            if len(positions) > 1 and name not in (*REPEATABLE, "rejected"):
                raise FedaimError(f"{self.path}, {place}: two columns are named '{first}'. Rename one.")
        if len(found.get("answer", ())) > 1 and "answer" not in joined:
            found["answer"] = self._without_choices(headers, found["answer"])
        if set(found.get("answer", ())) & set(found.get("maybe_choices", ())):  # they are people's answers
            del found["maybe_choices"]
        if not self.is_results:
            self._weigh_the_rest(headers, found)
        return Layout(headers, found, joined)

    def _weigh_the_rest(self, headers: Sequence[object], found: dict[str, list[int]]) -> None:
        """Names the columns that could have been read too. Some are added to `found`, for the rows to decide."""
        taken = {i for positions in found.values() for i in positions}
        spare = {fold(header): i for i, header in enumerate(headers) if i not in taken}
        for name in (
            name
            for name in ("caption", "question", "answer")
            if name in found and name not in self.given and not self.reading.headers
        ):
            known = sorted(dict.fromkeys(USUAL_HEADERS[name] + RARER_HEADERS[name]), key=VAGUE_HEADERS.__contains__)
            others = [spare[header] for header in known if header in spare and header != "multiplechoiceanswer"]
            others += [i for header, i in spare.items() if name == "caption" and OTHER_TEXT_HEADER.fullmatch(header)]
            if others and fold(headers[found[name][0]]) == "label":
                found["second_answer"] = others[:1]
            elif others:
                self.note_passed_over(name, headers[found[name][0]], [headers[i] for i in others])
        if "image" in found and "image" in spare and "image" not in self.given:
            found["maybe_embedded"] = [spare["image"]]
        for unused, pattern in UNREAD_HEADERS.items():
            unread = [f"'{headers[i]}'" for header, i in spare.items() if pattern.fullmatch(header)]
            if unread and unused in TASK_FIELDS[self.task] and unused not in found and unused not in self.given:
                use = "adds a column to the question" if unused == "context" else "and `end` take times in seconds"
                self.note(f"does not use {' and '.join(unread)}. In `columns`, `{unused}` {use}.")

    def _without_choices(self, headers: Sequence[object], positions: list[int]) -> list[int]:
        """Beside `answer`, columns that count from `answer_1` are the choices of a multiple-choice question."""
        plain = [i for i in positions if not fold(headers[i])[-1].isdigit()]
        if not plain and "answer" not in self.given:
            plain = [i for i, header in enumerate(headers) if fold(header) in RIGHT_CHOICE_HEADERS][:1]
        first = next((headers[i] for i in positions if re.search(r"[^\d.]0?[01]$", str(headers[i]).strip())), None)
        if len(plain) != 1 or first is None:
            return positions
        self.note(
            f"took '{headers[plain[0]]}' as the answer, and '{first}' and so on as choices to pick from. "
            f'If those are people\'s answers, set columns = {{ answer = "{str(first).strip().rstrip("01")}*" }}.'
        )
        return plain

    def no_header(self, first_row: Sequence[object] = ()) -> FedaimError:
        expected = "image,question,answer" if self.task == "vqa" else f"image,{self.reading.column}"
        seen = examples([repr(str(cell)[:30]) for cell in first_row], 8)
        return FedaimError(
            f"{self.path}: found no header like '{expected}'"
            f"{f' (it starts with {seen})' if seen else ''}. Add one, or name your own "
            'or their positions in the `columns` setting, such as columns = { image = "photo id" } or { image = 1 }.'
        )


class Layout:
    """Where each field is, in rows with one set of headers."""

    def __init__(self, headers: Sequence[object], positions: dict[str, list[int]], joined: Sequence[str] = ()) -> None:
        self.positions, self._joined = positions, joined
        self._header_of = {name: str(headers[found[0]]).strip() for name, found in positions.items()}
        used = {i for name, found in positions.items() if name not in _SHOWN_TOO for i in found}
        self._others = [(i, str(header).strip()) for i, header in enumerate(headers) if header and i not in used]
        # Fields whose header promises one text, not a list of them.
        self.singular = [n for n in REPEATABLE if n in positions and not fold(headers[positions[n][0]]).endswith("s")]

    def pick(self, cells: Sequence[Any]) -> dict[str, Any]:
        fields = {
            name: cells[positions[0]] if len(positions) == 1 else [cells[i] for i in positions]
            for name, positions in self.positions.items()
        }
        for name in self._joined:
            fields[name] = " ".join(filter(None, (_shown(cells[i]) for i in self.positions[name])))
        others = [(header, _shown(cells[i])) for i, header in self._others if type(cells[i]) is not dict]
        fields["columns"], fields["headers"] = shared_columns(tuple(others)), self._header_of
        return fields


def _shown(cell: object) -> str:
    if type(cell) is list:
        is_short = len(cell) <= _MOST_LISTED and not any(isinstance(item, list | dict) for item in cell)
        return LIST_MARK.join(map(_shown, cell)) if is_short else ""
    if isinstance(cell, float):
        return "" if math.isnan(cell) else str(cell).removesuffix(".0")
    text = "" if cell is None else str(cell).strip()
    if text.startswith(("['", '["')) and len(text) < 1000:  # a list that a data frame wrote
        with suppress(BadCell):
            return LIST_MARK.join(as_texts(text))
    return text if text.isascii() else text.encode(errors="replace").decode()


@lru_cache(maxsize=10_000)  # most rows repeat a few categories, and can share one mapping
def shared_columns(pairs: tuple[tuple[str, str], ...]) -> Mapping[str, str]:
    return dict(pairs)


def agreed_columns(known: Mapping[str, str], new: Mapping[str, str]) -> Mapping[str, str]:
    if known is new or not (known and new):
        return known or new
    agreed = {header: value if known.get(header, value) == value else "" for header, value in new.items()}
    return shared_columns(tuple({**known, **agreed}.items()))
