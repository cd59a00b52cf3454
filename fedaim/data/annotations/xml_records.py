"""Flat records from XML: one report a file, or a list of like elements."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, fromstring

from fedaim.data.annotations.headers import fold
from fedaim.errors import FedaimError

_IMAGE_TAG = re.compile(r"(parent)?(image|img|graphic)(name|path|file)?|filename")
_IMAGE_ATTRIBUTES = ("filename", "file", "path", "src", "href", "name", "id")
_LABELS = ("label", "name", "title")  # of a section, such as <AbstractText Label="FINDINGS">


def is_xml(text: str) -> bool:
    return re.match(r"\s*<(\?xml|[\w:.-]+[^<>]*>\s*<)", text[:10_000]) is not None


def records_in(text: str, path: Path) -> list[dict[str, Any]]:
    if "<!ENTITY" in text:
        raise FedaimError(f"{path}: is XML that defines entities, which are not read. Write their text out.")
    try:
        root = fromstring(text.lstrip())
    except ParseError as error:
        raise FedaimError(f"{path}: is not valid XML ({error}). Correct it there.") from None
    is_list = len({child.tag for child in root}) == 1 and all(len(child) for child in root)
    return [_record(element) for element in (root if is_list else [root])]


def _record(top: Element) -> dict[str, Any]:
    """Each element's text under its label or tag. What lies inside an image's element is about that image alone."""
    found, waiting = defaultdict(list, {_local(key): [value] for key, value in top.items()}), list(top)[::-1]
    while waiting:
        element = waiting.pop()
        tag, attributes = _local(element.tag), {fold(_local(key)): value for key, value in element.items()}
        label = next(filter(None, map(attributes.get, _LABELS)), None)
        if _IMAGE_TAG.fullmatch(fold(tag)):
            named = next(filter(None, map(attributes.get, _IMAGE_ATTRIBUTES)), "")
            if name := (element.text or "").strip() or named:
                found["image"].append(name)
                continue
        if len(element) and not (element.text or "").strip():
            waiting += list(element)[::-1]
        else:
            found[label or tag].append("".join(element.itertext()))
    return {key: values[0] if len(values) == 1 else values for key, values in found.items()}


def _local(name: str) -> str:
    return name.rpartition("}")[2]
