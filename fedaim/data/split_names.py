"""The names that people give their splits, in cells, keys, folders and file names."""

import re
from functools import lru_cache
from itertools import pairwise
from pathlib import PurePath

from fedaim.data.annotations.headers import fold

_NAMES = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("trainval", "trn"), "train"),
    **dict.fromkeys(("validate", "validating", "minival", "devel", "development", "eval", "evaluation"), "val"),
    **dict.fromkeys(("testdev", "teststd", "testa", "testb", "minitest", "testmini", "tst"), "test"),
    **dict.fromkeys(("holdout", "heldout"), "test"),
}
_FILLER = "set|data|dataset|split|list|files?|images?|imgs?|captions?|questions?|annotations?|labels?|qa"
_NAME = re.compile(rf"(?:{_FILLER})?({'|'.join(_NAMES)})(?:{_FILLER}|\d)*")
# Words that run together, as in "radiologytestdata". The exceptions are "latest data" and its like.
_RUN_TOGETHER = re.compile(r"(train|(?<!la)(?<!con)(?<!pro)test|validation|(?<![aeior])val)(?=data|set)")


@lru_cache(maxsize=1000)
def split_named(text: str) -> str:
    """The split that the whole text names, as "Validation", "val2014" and "test_images" do. Else ""."""
    match = _NAME.fullmatch(fold(text)[:100])
    return _NAMES[match[1]] if match else ""


def split_in_file_name(name: str) -> str:
    """The split that a word of the name gives, as in "captions_val2014.json" or "VQA_testset.json"."""
    words = re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())
    words += [*map("".join, pairwise(words)), *(part for word in words for part in _RUN_TOGETHER.findall(word))]
    found = {split_named(word) for word in words} - {""}
    if {"train", "test"} <= found:  # "train_test_split.csv" holds both
        return ""
    return next((split for split in ("train", "test", "val") if split in found), "")


def split_in_folders(folder: PurePath) -> str:
    return next(filter(None, map(split_named, folder.parts)), "")


def split_in_path(path: PurePath) -> str:
    return split_in_file_name(path.name) or split_in_folders(path.parent)
