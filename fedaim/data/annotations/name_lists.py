"""Reads a list of the images in one split."""

import re
from pathlib import Path

from fedaim.data.annotations.columns import USUAL_HEADERS, fold
from fedaim.data.annotations.text_files import decode_text, read_bytes
from fedaim.data.containers.archives import ZIP_MAGIC, is_archive
from fedaim.data.containers.parquet_images import PARQUET_MAGIC, is_parquet
from fedaim.data.images.files import has_image_suffix


def read_name_list(path: Path, encoding: str) -> list[str] | None:
    """The image names in a file of one name a line, or None if it is an annotation file."""
    if path.is_dir() or is_parquet(path) or is_archive(path):
        return None
    content = read_bytes(path)
    if content.startswith((PARQUET_MAGIC, ZIP_MAGIC)):
        return None
    text = decode_text(content, path, encoding)
    if re.match(r"\s*[\[{]", text):
        return None
    names: list[str] = []
    for line in filter(None, (line.strip(' \t",;') for line in text.splitlines())):
        if has_image_suffix(line) or re.fullmatch(r"[\w./\\-]+", line):
            if names or fold(line) not in USUAL_HEADERS["image"] + USUAL_HEADERS["image_id"]:
                names.append(line)
        elif names or re.search(r"[\t,;|]", line):
            return None
    return names or None
