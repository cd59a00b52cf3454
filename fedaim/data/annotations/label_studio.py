"""Reads a task of Label Studio's full JSON export, and the paths that Label Studio gives its images."""

import re
from collections import defaultdict
from typing import Any
from urllib.parse import unquote

from fedaim.data.annotations.cells import BadCell
from fedaim.data.annotations.columns import TEXT_FIELD, Schema
from fedaim.data.images.files import has_image_suffix

_LOCAL_FILE = re.compile(r"(?:https?://[^/]+)?/data/local-files/?\?d=(.*)")
_UPLOAD = re.compile(r"((?:https?://[^/]+)?/data/upload/\d+/)([0-9a-f]{8}-)?([^/]+)")


def is_task(record: dict[str, Any]) -> bool:
    annotations = record.get("annotations")
    return (
        isinstance(record.get("data"), dict)
        and isinstance(annotations, list)
        and all(isinstance(one, dict) and isinstance(one.get("result"), list) for one in annotations)
    )


def records(task: dict[str, Any], schema: Schema) -> list[dict[str, Any]]:
    """Flat records. Cancelled annotations and a model's predictions are not people's text."""
    data = {key: value for key, value in task["data"].items() if not isinstance(value, dict)}
    if "image" not in schema.match(list(data)):
        images = [key for key, value in data.items() if isinstance(value, str) and has_image_suffix(value)]
        data = {"image" if key in images[:1] else key: value for key, value in data.items()}
    text_field = TEXT_FIELD[schema.task]
    kept = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
    found = [{**data, "was_cancelled": True}] * (len(task["annotations"]) - len(kept))
    rest = {key: value for i, (key, value) in enumerate(data.items()) if i not in _positions(data, schema, text_field)}
    by_question: dict[str | None, list[str]] = defaultdict(list)
    chosen: dict[str, str] = {}
    for annotation in kept:
        for question, texts in _texts(annotation["result"], data, schema, chosen):
            by_question[question] += texts
    text_key = str(schema.given.get(text_field) or text_field)
    for question, texts in by_question.items():
        asked = {} if question is None else {str(schema.given.get("question") or "question"): question}
        found.append({**rest, **chosen, **asked, text_key: texts})
    return found if by_question or found else [{**rest, text_key: []}]


def _positions(record: dict[str, Any], schema: Schema, name: str) -> list[int]:
    return schema.match(list(record)).get(name, [])


def _texts(
    results: list[Any], data: dict[str, Any], schema: Schema, chosen: dict[str, str]
) -> list[tuple[str | None, list[str]]]:
    """One annotator's texts, each with the question that it answers, if that is not simply the task's."""
    boxes: dict[str, list[Any]] = defaultdict(list)
    targets, typed = {}, []
    for result in results:
        value = result.get("value") if isinstance(result, dict) else None
        if isinstance(value, dict) and (texts := value.get("text") or value.get("choices")):
            name = str(result.get("from_name"))
            boxes[name] += texts if isinstance(texts, list) else [texts]
            targets[name] = data.get(str(result.get("to_name")))
            typed += [name] * ("text" in value and name not in typed)
    names = list(boxes)
    found = {field: [names[i] for i in positions] for field, positions in schema.match(names).items()}
    asked = found.get("question", []) if found.get("answer") or len(typed) > 1 else []
    wanted = found.get(TEXT_FIELD[schema.task]) or [name for name in typed if name not in asked]
    if schema.task == "vqa":
        wanted = wanted or names
        # The VQA template shows several questions, and ties each answer's box to one.
        tied = [n for n in wanted if isinstance(targets[n], str) and not has_image_suffix(str(targets[n]))]
        if len(tied) > 1 or (tied and not asked and not _positions(data, schema, "question")):
            return [(targets[name], boxes[name]) for name in tied]
    if len(wanted) > 1 and not found.get(TEXT_FIELD[schema.task]):
        raise BadCell(f"has texts under '{wanted[0]}' and '{wanted[1]}'. Name the one to read in `columns`")
    chosen.update({n: str(boxes[n][0]) for n in names if n not in (*wanted, *asked, *typed)})
    texts = [text for name in wanted for text in boxes[name]]
    questions = [str(question) for name in asked for question in boxes[name]]
    if len(questions) > 1:
        if len(questions) != len(texts):
            raise BadCell(f"has {len(questions)} questions, but not as many answers. Give each question one")
        return [(question, [text]) for question, text in zip(questions, texts, strict=True)]
    return [(questions[0] if questions else None, texts)] if texts else []


def local_path(written: str) -> str | None:
    """The path of a file that Label Studio served from a folder."""
    return unquote(match[1]) if (match := _LOCAL_FILE.fullmatch(written)) else None


def upload_names(written: str) -> list[tuple[str, str]]:
    """What an uploaded file may be called now, each with what stood before: it got a folder and a random prefix."""
    if not (match := _UPLOAD.fullmatch(written)):
        return []
    name, mark = unquote(match[3]), match[2] or ""
    return [(mark + name, match[1]), (name, match[1] + mark)]
