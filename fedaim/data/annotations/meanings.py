"""Columns that change what a row means: it is a wrong example, its question goes on, it is one of several choices."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from fedaim.data.annotations.cells import BadCell, as_text, as_texts
from fedaim.data.annotations.choices import with_choices_made
from fedaim.data.annotations.columns import Row, Schema
from fedaim.data.annotations.marks import is_denied, is_flagged, is_true_or_false
from fedaim.data.annotations.segments import by_segment
from fedaim.data.images.files import has_image_suffix
from fedaim.errors import FedaimError

_FIELDS = frozenset("keep label second_answer prompt context history choices maybe_choices start span".split())
_ASKS = re.compile(r"[?？]|\banswer\b|bounding box", re.IGNORECASE)
_ASKS_FOR_A_CAPTION = re.compile(
    r"descri|caption|summar|report|findings|impression|explain|tell me about|(you|be) see|happening|going on|shown|"
    r"depict|(does|do) th\w+ \w+ show|what(.s| is) (in th\w+ \w+|this)\W*$",
    re.IGNORECASE,
)


def as_meant(rows: Iterator[Row], schema: Schema) -> Iterator[Row]:
    """Most files have no such column. The rest are taken whole, since one row seldom shows what a column is."""
    for row in rows:
        if _FIELDS.isdisjoint(row[1]):
            yield row
        else:
            found = _without_questions(without_wrong_texts([row, *rows], schema), schema)
            yield from _spread(with_choices_made(found, schema) if schema.task == "vqa" else found, schema)


def without_wrong_texts(found: Iterable[Row], schema: Schema) -> list[Row]:
    rows = list(found)
    for _, fields in rows:
        if "second_answer" in fields and is_true_or_false(fields["answer"]):
            fields["label"], fields["answer"] = fields["answer"], fields.pop("second_answer")
            fields["headers"] = {**fields["headers"], "label": fields["headers"]["answer"]}
        elif "second_answer" in fields:
            schema.note_passed_over("answer", fields["headers"]["answer"], [fields["headers"]["second_answer"]])
    labelled = [fields for _, fields in rows if fields.get("label") not in (None, "")]
    is_verdict = all(is_true_or_false(fields["label"]) for fields in labelled)
    if not is_verdict and all(is_flagged(fields["label"]) or is_denied(fields["label"]) for fields in labelled):
        _refuse_if_verdicts(labelled, schema)
    kept = []
    for place, fields in rows:
        name = "keep" if "keep" in fields or not is_verdict else "label"
        if name not in fields or not is_denied(fields[name]):
            kept.append((place, fields))
        elif any(fields.get(text) for text in ("caption", "question", "answer")):
            header = fields["headers"][name]
            schema.note(f"rows whose '{header}' is false are left out. To use them, set columns = {{ keep = \"\" }}.")
            kept.append((place, {"left_out": f"has a false '{header}'"}))
        else:
            schema.findings.notes[f"{schema.path.parent}: inactive entries, which hold no text, are passed over."] = (
                None
            )
    return kept


def _refuse_if_verdicts(labelled: list[dict[str, Any]], schema: Schema) -> None:
    """0 and 1 may be an image's class. Where one image has both, they are about its texts."""
    seen = defaultdict(set)
    for fields in labelled:
        seen[repr([fields.get(name) for name in ("image", "image_id", "question")])].add(is_flagged(fields["label"]))
    header = labelled[0]["headers"]["label"]
    advice = f'To leave out the rows where it is 0 or no, set columns = {{ keep = "{header}" }}; to use all, keep = "".'
    if any(len(labels) > 1 for labels in seen.values()):
        raise FedaimError(f"{schema.path}: '{header}' may say whether each text is true of its image. {advice}")
    if schema.task == "captioning" and {False} in seen.values():
        schema.note(f"'{header}' is taken as the image's class, and not as whether its text is true. {advice}")


def _without_questions(rows: list[Row], schema: Schema) -> list[Row]:
    """A chat's reply is a caption only if one was asked for."""
    chats = [fields for _, fields in rows if "prompt" in fields and "left_out" not in fields]
    asking = [one for one in chats if _ASKS.search(one["prompt"]) and not _ASKS_FOR_A_CAPTION.search(one["prompt"])]
    if asking and len(asking) == len(chats):
        schema.note('its prompts are all questions, and the replies are taken as captions. Is the task "vqa"?')
    else:
        for fields in asking:
            fields["left_out"] = "asks a question, so its reply is no caption"
    return rows


def _spread(rows: list[Row], schema: Schema) -> Iterator[Row]:
    for place, fields in rows:
        try:
            for turn in [fields] if "left_out" in fields else _turns(fields, schema):
                yield from ((place, part) for part in by_segment(turn))
        except BadCell as error:
            raise FedaimError(f"{schema.path}, {place}: {error}.") from None


def _turns(fields: dict[str, Any], schema: Schema) -> Iterator[dict[str, Any]]:
    """Alpaca's `history` holds the earlier questions and answers, and its `input` the rest of the question."""
    for number, (question, answer) in enumerate(_pairs(fields.get("history")), 1):
        own_id = fields.get("question_id")
        earlier_id = None if own_id in (None, "") else f"{own_id}-earlier-{number}"
        yield {**fields, "question": question, "answer": [answer], "question_id": earlier_id}
    more = " ".join(as_texts([fields.get("context")]))
    if more and not has_image_suffix(more):
        fields = {**fields, "question": f"{as_text(fields.get('question'))} {more}"}
        if "context" not in schema.given:
            schema.note("each question goes on with its 'input'. To leave that out, set columns = { context = \"\" }.")
    yield fields


def _pairs(history: Any) -> list[Any]:
    """In a hospital's table, `history` is the patient's, and plain text."""
    if isinstance(history, str) and re.match(r"\s*\[\s*[\[(]", history):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError):
            history = ast.literal_eval(history.strip())
    if not isinstance(history, list) or all(isinstance(item, str) for item in history):
        return []
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise BadCell('has a history that is not pairs of question and answer. Set columns = { history = "" }')
    return history
