"""Rows from JSON: JSON Lines, lists of objects, COCO, Karpathy, official VQA, and files keyed by split or by id."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fedaim.data.annotations.columns import TEXT_FIELD, Row, Schema, fold
from fedaim.data.annotations.headers import KEY_HEADER
from fedaim.data.annotations.joins import UNLISTED, Table, joined, spell_their_ids
from fedaim.data.annotations.records import Records
from fedaim.data.annotations.tables import headed_rows, headerless_rows
from fedaim.data.annotations.text_files import parse_json
from fedaim.data.split_names import split_named
from fedaim.errors import FedaimError

_LONGEST_FIRST_LINE = 10_000_000  # of JSON Lines; a whole data set may be one line of JSON
_MAIN_FIELDS = ("image", "image_id", "caption", "question", "question_id", "answer", "answer_type", "split")
_OWN_SPLIT_KEYS = ("split", "datasetsplit", "datasettype", "datasubtype")
_FEW_LISTS = 3  # may be splits or versions under unusual names; more are classes or patients
_IMAGE_LISTS = ("image", "video", "clip", "file", "studie")
_VQA_HALF = re.compile(r"questions|annotations|openended|multiplechoice")


def is_json(text: str) -> bool:
    return re.match(r'\s*(\{\s*["}]|\[\s*[\[\]{])', text) is not None


def json_rows(text: str, schema: Schema) -> Iterator[Row]:
    # A line that closes an object, followed by one that opens another with no comma between them.
    if re.match(r"\s*\{[^\r\n]*\}[ \t]*[\r\n]\s*\{", text[:_LONGEST_FIRST_LINE]):
        lines = enumerate(re.split(r"\r\n|\r|\n", text), 1)
        records = ((f"line {n}", parse_json(line, schema.path, n)) for n, line in lines if line.strip())
        return Records(schema).placed(records)
    document = parse_json(text, schema.path)
    schema.findings.splits.update(_own_splits(document))
    return _document_rows(document, Records(schema))


def _own_splits(document: Any) -> set[str]:
    """What a file says of itself, at its top or under `info`."""
    headers = [document, document.get("info")] if isinstance(document, dict) else []
    said = (
        v for h in headers if isinstance(h, dict) for k, v in h.items() if type(v) is str and fold(k) in _OWN_SPLIT_KEYS
    )
    return set(map(split_named, said)) - {""}


def _document_rows(document: Any, records: Records, may_hold_splits: bool = True) -> Iterator[Row]:
    schema = records.schema
    if isinstance(document, list) and document and all(type(row) is list for row in document) and not schema.given:
        placed = [(f"item {number}", row) for number, row in enumerate(document, 1)]
        return headed_rows(iter(placed), schema) or headerless_rows(iter(placed), schema) or records.listed(document)
    if not isinstance(document, dict):
        return records.listed(document)
    lists = {fold(key): value for key, value in document.items() if isinstance(value, list)}
    parts = {key: value for key, value in lists.items() if not value or isinstance(value[0], dict)}
    has_other_key = parts.get("images") and not {"id", "cocoid", "imageid", "imgid"} & {*map(fold, parts["images"][0])}
    if has_other_key and not schema.is_one_of_several and (tables := _related_tables(document, records)) is not None:
        return (row for table in tables for row in table.rows)
    if "images" in parts and schema.task == "captioning" and not parts.keys() & {"captions", "sentences", "reports"}:
        return _listed_images(parts["images"], parts.get("annotations", []), records)
    if parts.keys() & {"questions", "annotations"} and not _names_an_image(document, schema):
        return _questions_and_answers(parts, records)
    if "data" in lists and all(isinstance(row, list) for row in lists["data"]) and lists.get("columns"):
        return records.listed([dict(zip(map(str, lists["columns"]), row, strict=False)) for row in lists["data"]])
    if "data" in lists:
        return records.listed(lists["data"])
    if may_hold_splits and any(split_named(key) and isinstance(document[key], list | dict) for key in document):
        return _by_split(document, records)
    if (tables := _related_tables(document, records)) is not None:
        return (row for table in tables for row in table.rows)
    if schema.is_header(list(document)) or _names_an_image(document, schema):
        return records.listed(_by_column(document, schema) or [document])
    if holders := [key for key, value in document.items() if _holds_samples(value, records)]:
        if len(holders) == len(document) > _FEW_LISTS and all(type(value) is list for value in document.values()):
            return records.placed((f"key '{key}'", record) for key in document for record in document[key])
        if len(holders) > 1:
            raise FedaimError(f"{schema.path}: has samples under '{holders[0]}' and '{holders[1]}'. Keep one list.")
        return _document_rows(document[holders[0]], records, may_hold_splits=False)
    return _keyed(document["database"] if type(document.get("database")) is dict else document, records)


def _related_tables(document: dict[str, Any], records: Records) -> list[Table] | None:
    """Lists whose records point to one another's by an id, as `sentences` do to `videos`. Else None."""
    schema = records.schema
    lists = {key: value for key, value in document.items() if value and type(value) is list and type(value[0]) is dict}
    if (
        not 0 < len(lists) <= _FEW_LISTS + 2
        or not all(map(str.isidentifier, lists))
        or _names_an_image(document, schema)
    ):
        return None
    firsts = {key: schema.match(list(value[0])).keys() for key, value in lists.items()}
    texts = [key for key, fields in firsts.items() if fields & {"caption", "question"}]
    has_ids = all(any(KEY_HEADER.fullmatch(fold(name)) for name in lists[key][0]) for key in texts or lists)
    names_images = [key for key, fields in firsts.items() if fields & {"image", "image_id"}]
    is_part = schema.is_one_of_several and len(lists) == 1
    if not has_ids or not (is_part or (len(texts) == 1 and names_images and "image" not in firsts[texts[0]])):
        return None
    related = (
        key
        for key in lists
        if is_part
        or key in texts
        or firsts[key] & {"image_id", "answer", "split"}
        or fold(key).rstrip("s") in _IMAGE_LISTS
    )
    tables = [Table(schema.path, f"'{key}'", list(records.listed(lists[key], f"'{key}', item"))) for key in related]
    return tables if is_part else joined(tables, schema)


def _names_an_image(document: dict[str, Any], schema: Schema) -> bool:
    """As a file of JSON Lines does that has one line."""
    values = list(document.values())
    found = [values[i] for i in schema.match([k if fold(k) != "name" else "" for k in document]).get("image", ())]
    return any(isinstance(value[0] if isinstance(value, list) and value else value, str) for value in found)


def _holds_samples(value: Any, records: Records) -> bool:
    """Whether this is a list or a mapping of records that name their own images, under a key that means nothing."""
    items = list(value.values())[:1] if isinstance(value, dict) else value[:1] if isinstance(value, list) else []
    if not items or not isinstance(items[0], dict):
        return False
    rows = records.fields("item 1", items[0])
    return any(row.get("image") and row.keys() & {"caption", "question", "answer"} for row in rows)


def _by_split(document: dict[str, Any], records: Records) -> Iterator[Row]:
    for key, part in document.items():
        if (split := split_named(key)) and isinstance(part, list | dict) and part:
            if isinstance(part, list) and all(isinstance(item, str) for item in part):  # images without text
                part = [{"image": name} for name in part]
            for place, fields in _document_rows(part, records, may_hold_splits=False):
                yield f"'{key}', {place}", {**fields, "split": split, "part": split}
        elif isinstance(part, list) and part:
            yield f"'{key}'", {"left_out": "is not the name of a split"}


def _by_column(document: dict[str, Any], schema: Schema) -> list[dict[str, Any]]:
    """A data frame saves each column as a list, or as a mapping from the row's number."""
    found, values = schema.match(list(document)), list(document.values())
    main = [values[positions[0]] for name, positions in found.items() if name in _MAIN_FIELDS]
    if len(main) > 1 and all(isinstance(column, dict) and column.keys() == main[0].keys() for column in main):
        return [{key: v.get(row) for key, v in document.items() if isinstance(v, dict)} for row in main[0]]
    if len(main) > 1 and all(isinstance(column, list) for column in main):
        if len({len(column) for column in main}) > 1:
            raise FedaimError(f"{schema.path}: its columns differ in length. Give each image its own object.")
        whole = {key: v for key, v in document.items() if isinstance(v, list) and len(v) == len(main[0])}
        return [dict(zip(whole, row, strict=True)) for row in zip(*whole.values(), strict=True)]
    return []


def _keyed(document: dict[str, Any], records: Records) -> Iterator[Row]:
    """Each key is an image, or else the id of a record that names its image."""
    schema, has_text = records.schema, False
    for key, value in document.items():
        place, items = f"key '{key}'", value if isinstance(value, list) else [value]
        if schema.task == "captioning" or schema.is_results:
            is_plain = not any(isinstance(item, dict | list) for item in items)
            if is_plain:
                has_text = True
                name = "image" if schema.task == "captioning" else "question_id"
                yield place, {name: key, TEXT_FIELD[schema.task]: items}
                continue
        if not all(isinstance(item, dict) for item in items):
            raise schema.no_header()
        rows = [fields for item in items for fields in records.fields(place, item)]
        for fields in rows:
            has_text = has_text or bool(fields.keys() & {"caption", "question", "answer"})
            is_named = fields.get("image") or fields.get("image_id") is not None
            if schema.task == "vqa" and len(rows) == 1 and (is_named or not fields.get("question")):
                fields.setdefault("question_id", key)
            elif not is_named:
                fields["image"] = key
            yield place, fields
    if not has_text:
        raise schema.no_header()


def _file_names(images: list[Any], records: Records) -> Iterator[Row]:
    for number, image in enumerate(images, 1):
        rows = records.fields(f"image {number}", image)
        own = {fold(key): value for key, value in image.items()} if isinstance(image, dict) else {}
        for fields in rows:
            if (image_id := own.get("cocoid", own.get("id"))) is not None:
                fields["image_id"] = image_id
            if own.get("filepath") and own.get("filename"):
                fields["image"] = f"{own['filepath']}/{own['filename']}"
            yield f"image {number}", fields


def _listed_images(images: list[Any], annotations: list[Any], records: Records) -> Iterator[Row]:
    """COCO keeps captions in a list of their own; Karpathy's files keep them under each image."""
    listed = []
    for place, fields in _file_names(images, records):
        listed += [(place, fields)] * bool(annotations)
        yield place, {**fields, "listing": True}
    with_image = _by_id(listed, ("image",), records.schema)
    for place, fields in records.listed(annotations, "annotation"):
        if "caption" not in fields:
            raise FedaimError(f"{records.schema.path}, {place}: has no 'caption'. Use COCO's captions file.")
        yield place, with_image(fields)


def _by_id(listed: Iterable[Row], names: Sequence[str], schema: Schema) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Adds these fields to a row, from the entry for its image in a list of images."""
    images: dict[str, dict[str, Any]] = {}
    for place, entry in (row for row in listed if row[1].get("image_id") is not None):
        key, own = str(entry["image_id"]), {name: entry[name] for name in names if entry.get(name)}
        if images.get(key, own).get("image") != own.get("image"):
            raise FedaimError(f"{schema.path}, {place}: has the id {key}, and so has another image. Correct one.")
        images[key] = own
    is_found_by_id = spell_their_ids((key, own.get("image")) for key, own in images.items())

    def with_image(fields: dict[str, Any]) -> dict[str, Any]:
        if (own := images.get(str(fields.get("image_id")))) is not None:
            return own | fields
        is_lost = fields.get("image_id") is not None and not (fields.get("image") or is_found_by_id)
        return fields | UNLISTED if is_lost else fields

    return with_image


def _questions_and_answers(parts: dict[str, list[Any]], records: Records) -> Iterator[Row]:
    """One half of the official format or both, and perhaps a list that gives each image id its file."""
    listed = _file_names(parts.get("images", []), records)
    with_image = _by_id(listed, ("image", "split", "group"), records.schema)
    halves = [name for name in ("questions", "annotations") if name in parts]
    for number, name in enumerate(halves):
        for place, fields in records.listed(parts[name], name.removesuffix("s")):
            if not number or "question_id" in fields:
                yield place, with_image(fields) if "images" in parts else fields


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
