"""Works out which header or JSON key holds what."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from fedaim.data.limits import MAX_COLUMNS
from fedaim.data.samples import examples
from fedaim.errors import FedaimError
from fedaim.settings.base import Task
from fedaim.settings.data import Columns

# A place in a file, such as "line 7", and the values there by field. Beside the fields below, a row may have:
#   columns      its other columns
#   listing      it only lists an image, whose text is in other rows
#   named_split  the split that the name of its file or folder gives
#   part         the part of the file in which its id is unique
#   left_out     why it is left out on purpose; with is_file, the place is a file of its own
#   if_no_image, if_empty   what to say if it has no image, or no text
Row = tuple[str, dict[str, Any]]


def _table(**headers: str) -> dict[str, list[str]]:
    return {name: text.split() for name, text in headers.items()}


# By preference, compared without case, spaces or punctuation.
USUAL_HEADERS = _table(
    image="filename imagename imagepath imagefile image img imgpath imgname filepath file photo path",
    image_id="imageid imgid cocoid",
    caption="captions caption sentences sentence comment text description raw",
    question="question questiontext",
    question_id="questionid qid",
    answer="answers answer multiplechoiceanswer label",
    answer_type="answertype",
    split="split",
)
# Tried where a file has none of the usual ones. The first release did not know them.
RARER_HEADERS = _table(
    image="images imagepaths imagefiles imagefilename imgfile fname picture figurepath dicompath dicomid "
    "sopinstanceuid imageurl captioning name",
    caption="report captionstr captiontext txt suffix",
    question="questions query prompt instruction problem user prefix text",
    answer="directanswers correctanswer gtanswer groundtruth response output assistant suffix",
    maybe_split="splitname datasplit datasetsplit imagesplit set setname subset partition phase fold",
    is_train="istrain istraining",
    is_val="isval isvalid isvalidation",
    is_test="istest",
    maybe_choices="choices options",
    group="group",
    rejected="isrejected isprecanned wascancelled rejected",
)
# A file of results may hold the true text too, so these come first there.
PREDICTION_HEADERS = (
    "prediction predictions pred predicted predanswer predictedanswer modelanswer predcaption predictedcaption "
    "generatedcaption generatedtext hypothesis modeloutput output response"
).split()
_RIGHT_CHOICE = ("correctanswer", "correct", "rightanswer", "gtanswer")
# These may fill several columns: caption_1, caption_2 and so on.
REPEATABLE = ("caption", "answer")
_ABOUT_A_ROW = ("maybe_split", "is_train", "is_val", "is_test", "group", "rejected", "choices", "maybe_choices")
TASK_FIELDS: dict[Task, tuple[str, ...]] = {
    "captioning": ("image", "image_id", "caption", "split", *_ABOUT_A_ROW),
    "vqa": ("image", "image_id", "answer", "question", "question_id", "answer_type", "split", *_ABOUT_A_ROW),
}
TEXT_FIELD: dict[Task, str] = {"captioning": "caption", "vqa": "answer"}


def fold(header: object) -> str:
    return re.sub(r"[\W_]+", "", str(header).casefold())


@dataclass
class Findings:
    """What reading a site's files has shown so far."""

    notes: dict[str, None] = field(default_factory=dict)
    columns: set[str] = field(default_factory=set)  # the fields that were found under a header that the user gave
    splits: set[str] = field(default_factory=set)  # that files give themselves, in a header, a folder or a column


@dataclass(frozen=True)
class Schema:
    """The fields to look for in one file."""

    path: Path
    task: Task
    columns: Columns
    findings: Findings = field(default_factory=Findings)
    as_first_release: bool = False
    is_results: bool = False
    may_lack_columns: bool = False  # the usual headers stand in for given ones that this file lacks

    @cached_property
    def given(self) -> dict[str, str | int]:
        return {name: header for name, header in self.columns if header is not None and name in TASK_FIELDS[self.task]}

    def note(self, text: str) -> None:
        self.findings.notes[f"{self.path}: {text}"] = None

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
        searches = [(USUAL_HEADERS, folded)]
        if not self.as_first_release:
            searches += [(RARER_HEADERS, folded), (USUAL_HEADERS, ends), (RARER_HEADERS, ends)]
        for table, candidates in searches:
            for name in free:
                is_first_choice = table is USUAL_HEADERS and candidates is folded
                if name in found or (not is_first_choice and self._needless(name, found)):
                    continue
                taken = {i for positions in found.values() for i in positions}
                spare = ["" if i in taken else candidate for i, candidate in enumerate(candidates)]
                if positions := self._first_of(name, table.get(name, []), spare):
                    found[name] = positions
        if self.is_results and "id" in folded and not found.keys() & {"image", "image_id", "question_id"}:
            found["question_id" if self.task == "vqa" else "image_id"] = [folded.index("id")]
        return found

    def _needless(self, name: str, found: Mapping[str, list[int]]) -> bool:
        has_split = "split" in found or "split" in self.given
        return (name in ("image", "image_id") and ("image" in found or "image_id" in found)) or (
            name in ("maybe_split", "is_train", "is_val", "is_test") and has_split
        )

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
        if not wanted or (self.may_lack_columns and self._is_for_the_other_file(name, folded)):
            return []
        if isinstance(header, str):
            stems = [text.rstrip("0123456789") for text in folded] if name in REPEATABLE else folded
            positions = [i for i, stem in enumerate(stems) if wanted in (stem, folded[i])]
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
        found = self.match(cells).keys() - _ABOUT_A_ROW
        return len(found) >= 2 and any(name in found for name in ("image", "image_id", "question_id"))

    def layout(self, headers: Sequence[object], place: str) -> "Layout":
        if len(headers) > MAX_COLUMNS:
            raise FedaimError(f"{self.path}, {place}: has over {MAX_COLUMNS:,} columns. Remove unused ones.")
        found = self.match(headers)
        for name, positions in found.items():
            first, last = (str(headers[i]) for i in (positions[0], positions[-1]))
            if first.rpartition(".")[0] != last.rpartition(".")[0] and not last.rpartition(".")[2].isdecimal():
                raise FedaimError(f"{self.path}, {place}: the {name} could be '{first}' or '{last}'. Set `columns`.")
            if len(positions) > 1 and name not in (*REPEATABLE, "rejected"):
                raise FedaimError(f"{self.path}, {place}: two columns are named '{first}'. Rename one.")
        if len(found.get("answer", ())) > 1 and not self.as_first_release:
            found["answer"] = self._without_choices(headers, found["answer"])
        return Layout(headers, found)

    def _without_choices(self, headers: Sequence[object], positions: list[int]) -> list[int]:
        """Beside `answer`, columns that count from `answer_1` are the choices of a multiple-choice question."""
        plain = [i for i in positions if not fold(headers[i])[-1].isdigit()]
        if not plain and "answer" not in self.given:
            plain = [i for i, header in enumerate(headers) if fold(header) in _RIGHT_CHOICE][:1]
        first = next((headers[i] for i in positions if re.search(r"[^\d.]0?[01]$", str(headers[i]).strip())), None)
        if len(plain) != 1 or first is None:
            return positions
        self.note(
            f"took '{headers[plain[0]]}' as the answer, and '{first}' and so on as choices to pick from. "
            f'If those are people\'s answers, set columns = {{ answer = "{str(first).strip().rstrip("01")}*" }}.'
        )
        return plain

    def no_header(self, first_row: Sequence[object] = ()) -> FedaimError:
        expected = "image,caption" if self.task == "captioning" else "image,question,answer"
        seen = examples([repr(str(cell)[:30]) for cell in first_row], 8)
        return FedaimError(
            f"{self.path}: found no header like '{expected}' for the task {self.task}"
            f"{f' (it starts with {seen})' if seen else ''}. Add one, or name your own "
            'or their positions in the `columns` setting, such as columns = { image = "photo id" } or { image = 1 }.'
        )


class Layout:
    """Where each field is, in rows with one set of headers."""

    def __init__(self, headers: Sequence[object], positions: dict[str, list[int]]) -> None:
        self.positions = positions
        used = {i for name, found in positions.items() if name not in ("group", "maybe_split") for i in found}
        self._others = [(i, str(header).strip()) for i, header in enumerate(headers) if header and i not in used]
        # Fields whose header promises one text, not a list of them.
        self.singular = [n for n in REPEATABLE if n in positions and not fold(headers[positions[n][0]]).endswith("s")]

    def pick(self, cells: Sequence[Any]) -> dict[str, Any]:
        fields = {
            name: cells[positions[0]] if len(positions) == 1 else [cells[i] for i in positions]
            for name, positions in self.positions.items()
        }
        others = ((header, _shown(cells[i])) for i, header in self._others if not isinstance(cells[i], list | dict))
        fields["columns"] = shared_columns(tuple(others))
        return fields


def _shown(cell: object) -> str:
    if isinstance(cell, float):
        return "" if math.isnan(cell) else str(cell).removesuffix(".0")
    text = "" if cell is None else str(cell).strip()
    return text if text.isascii() else text.encode(errors="replace").decode()


@lru_cache(maxsize=10_000)  # most rows repeat a few categories, and can share one mapping
def shared_columns(pairs: tuple[tuple[str, str], ...]) -> Mapping[str, str]:
    return dict(pairs)
