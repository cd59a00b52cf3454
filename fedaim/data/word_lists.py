"""Reads a list of concept words."""

import re
from importlib.resources import files
from pathlib import Path

from fedaim.data.annotations.text_files import read_text
from fedaim.data.limits import MAX_CONCEPTS
from fedaim.errors import FedaimError


def read_concepts(path: Path | None) -> list[str]:
    """The user's list, or the built-in one."""
    words = _words(read_text(path) if path else _built_in("concepts.txt"))
    if not 1 <= len(words) <= MAX_CONCEPTS:
        raise FedaimError(f"{path}: lists {len(words):,} words. List from 1 to {MAX_CONCEPTS:,}.")
    return words


def common_words() -> list[str]:
    """With the concepts, these make the public vocabulary of decoders that are shared."""
    return _words(_built_in("common_words.txt"))


def _built_in(name: str) -> str:
    return (files("fedaim.data") / name).read_text(encoding="utf-8")


def _words(text: str) -> list[str]:
    """Words stand apart by spaces, commas, semicolons or lines; # starts a comment."""
    return list(dict.fromkeys(re.findall(r'[^\s,;"]+', re.sub(r"#.*", "", text).lower())))
