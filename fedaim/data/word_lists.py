"""Reads a list of concepts."""

import re
from importlib.resources import files
from pathlib import Path

from fedaim.data.annotations.text_files import read_text
from fedaim.data.limits import MAX_CONCEPTS
from fedaim.errors import FedaimError
from fedaim.machine.terminal import log
from fedaim.settings.model import CONCEPT_LISTS

LONGEST_PHRASE = 6  # words


def read_concepts(path: Path | None, phrases: bool = True) -> list[str]:
    """The user's list, or the everyday one. Lines, commas and semicolons part entries; # starts a comment."""
    if path is None:
        return _words(_built_in("concepts.txt"))
    text = read_text(path)
    concepts = _entries(text) if phrases else _words(text)
    lengths = [len(entry.split()) for entry in concepts]
    if max(lengths, default=0) > (LONGEST_PHRASE if len(concepts) > 1 else 1):
        log.warning("%s: is read as single words, as it runs words together. To keep phrases, put one on a line.", path)
        concepts = _words(text)
    if not 1 <= len(concepts) <= MAX_CONCEPTS:
        raise FedaimError(f"{path}: lists {len(concepts):,} words. List from 1 to {MAX_CONCEPTS:,}.")
    return concepts


def all_concepts() -> list[str]:
    """The everyday list, and then each specialist one."""
    lists = [read_concepts(path) for path in (None, *CONCEPT_LISTS.values())]
    return list(dict.fromkeys(concept for concepts in lists for concept in concepts))


def question_words() -> list[str]:
    return _words(_built_in("question_words.txt"))


def common_words() -> list[str]:
    """With the concepts, these make the public vocabulary of the paper's decoders, when they are shared."""
    return _words(_built_in("common_words.txt"))


def _built_in(name: str) -> str:
    return (files("fedaim.data") / name).read_text(encoding="utf-8")


def _entries(text: str) -> list[str]:
    parts = re.findall(r'[^\r\n\t,;"]+', re.sub(r"#.*", "", text).lower())
    return list(dict.fromkeys(" ".join(part.split()) for part in parts if not part.isspace()))


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(word for entry in _entries(text) for word in entry.split()))
