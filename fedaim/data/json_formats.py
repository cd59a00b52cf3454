"""Rows from JSON: COCO, Karpathy, official VQA, lists of objects and JSON Lines."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedaim.data.columns import Row, Schema, fold
from fedaim.data.text_files import parse_json
from fedaim.errors import FedaimError

_LONGEST_FIRST_LINE = 10_000_000  # of JSON Lines; a whole data set may be one line of JSON
_VQA_HALF = re.compile(r"questions|annotations|openended|multiplechoice")


def is_json(text: str) -> bool:
    return re.match(r'\s*(\{\s*["}]|\[\s*[\[\]{])', text) is not None


def json_rows(text: str, schema: Schema) -> Iterator[Row]:
    # A line that closes an object, followed by one that opens another with no comma between them.
    if re.match(r"\s*\{[^\r\n]*\}[ \t]*[\r\n]\s*\{", text[:_LONGEST_FIRST_LINE]):
        lines = enumerate(re.split(r"\r\n|\r|\n", text), 1)
        return schema.placed_rows((f"line {n}", parse_json(line, schema.path, n)) for n, line in lines if line.strip())
    document = parse_json(text, schema.path)
    if isinstance(document, list):
        return schema.rows(document)
    parts = {fold(key): value for key, value in document.items() if isinstance(value, list)}
    if "images" in parts and schema.task == "captioning":
        return _listed_images(parts["images"], parts.get("annotations", []), schema)
    for name in ("questions", "annotations", "data"):
        if name in parts:
            return schema.rows(parts[name], name.removesuffix("s").replace("data", "item"))
    if schema.is_header(list(document)):
        return schema.rows([document])
    if schema.task == "captioning" and all(Path(name).suffix for name in document):
        return ((f"key '{name}'", {"image": name, "caption": value}) for name, value in document.items())
    raise schema.no_header()


def _listed_images(images: list[Any], annotations: list[Any], schema: Schema) -> Iterator[Row]:
    """COCO keeps captions in a list of their own; Karpathy's files keep them under each image."""
    names = {}
    for (place, fields), image in zip(schema.rows(images, "image"), images, strict=True):
        own = {fold(key): value for key, value in image.items()}
        if (image_id := own.get("cocoid", own.get("id"))) is not None:
            fields["image_id"] = image_id
        if own.get("filepath") and own.get("filename"):
            fields["image"] = f"{own['filepath']}/{own['filename']}"
        names[str(fields.get("image_id"))] = fields.get("image")
        yield place, {**fields, "listing": True}
    for place, fields in schema.rows(annotations, "annotation"):
        if "caption" not in fields:
            raise FedaimError(f"{schema.path}, {place}: has no 'caption'. Use COCO's captions file.")
        yield place, {"image": names.get(str(fields.get("image_id"))), **fields}


def other_half(path: Path) -> Path | None:
    """The official VQA answers beside a questions file, or the other way round."""
    stem = fold(path.stem)
    wanted = "annotations" if "questions" in stem else "questions"
    if wanted in stem or not _VQA_HALF.search(stem):
        return None
    for other in sorted(path.parent.glob("*.[jJ][sS][oO][nN]"), reverse=True):
        name = fold(other.stem)
        if wanted in name and _VQA_HALF.sub("", name) == _VQA_HALF.sub("", stem):
            return other
    return None
