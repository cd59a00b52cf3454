"""Reads a file that only says which images are in which split."""

import csv
import re
from collections import defaultdict
from pathlib import Path

from fedaim.data.annotations.columns import USUAL_HEADERS, fold
from fedaim.data.annotations.text_files import decode_text, parse_json, read_bytes
from fedaim.data.containers.archives import ZIP_MAGIC, is_archive
from fedaim.data.containers.parquet_images import PARQUET_MAGIC, is_parquet
from fedaim.data.images.files import has_image_suffix
from fedaim.data.split_names import split_named

NameLists = dict[str, list[str]]  # by split; under "" if the file is one plain list
_IMAGE_HEADERS = USUAL_HEADERS["image"] + USUAL_HEADERS["image_id"]


def read_name_lists(path: Path, encoding: str) -> NameLists | None:
    """From a name a line, a JSON list, JSON lists by split, or a table of image and split. Else None."""
    if path.is_dir() or is_parquet(path) or is_archive(path):
        return None
    content = read_bytes(path)
    if content.startswith((PARQUET_MAGIC, ZIP_MAGIC)):
        return None
    text = decode_text(content, path, encoding)
    if re.match(r"\s*[\[{]", text):
        return _from_json(text, path)
    lines = text.splitlines()
    return _from_table(lines) or _from_lines(lines)


def _from_json(text: str, path: Path) -> NameLists | None:
    start = re.match(r'\s*(?:\{\s*"([^"]{1,50})"\s*:\s*)?\[\s*["\d]', text)  # so that large annotations are parsed once
    if not start or (start[1] and not split_named(start[1])):
        return None
    document = parse_json(text, path)
    lists: NameLists = defaultdict(list)
    for key, names in document.items() if start[1] else [("", document)]:
        if (key and not split_named(key)) or type(names) is not list or any(type(n) not in (str, int) for n in names):
            return None
        lists[split_named(key)] += map(str, names)
    return dict(lists)


def _from_table(lines: list[str]) -> NameLists | None:
    if not (header := re.fullmatch(r"([^,;\t]+)([,;\t])([^,;\t]+)", lines[0] if lines else "")):
        return None
    if fold(header[1]) not in _IMAGE_HEADERS or fold(header[3]) not in ("split", "set", "subset", "partition"):
        return None
    lists = defaultdict(list)
    try:
        for cells in csv.reader(lines[1:], delimiter=header[2], skipinitialspace=True):
            if len(cells) == 2 and split_named(cells[1]):
                lists[split_named(cells[1])].append(cells[0].strip())
            elif any(cells):
                return None
    except csv.Error:
        return None
    return dict(lists) if len(lists) > 1 else None  # one split alone is a test set without references


def _from_lines(lines: list[str]) -> NameLists | None:
    names: list[str] = []
    for line in filter(None, (line.strip(' \t",;') for line in lines)):
        if (has_image_suffix(line) and "\t" not in line) or re.fullmatch(r"[\w./\\-]+", line):
            if names or fold(line) not in _IMAGE_HEADERS:
                names.append(line)
        elif names or re.search(r"[\t,;|]", line):
            return None
    return {"": names} if names else None
