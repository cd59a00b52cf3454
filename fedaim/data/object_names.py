"""The words that may name an object of a detector's label, each with its plural."""

from functools import cache
from importlib.resources import files

from fedaim.data.words import plural

Name = tuple[str, str]  # singular and plural


@cache
def names_of(label: str) -> frozenset[Name]:
    words = label.lower().replace("_", " ").split()
    if not words or words == ["n/a"]:
        return frozenset()
    names = dict(_built_in().get(" ".join(words), {}))
    if words[-1] not in names.values():
        names.setdefault(words[-1], plural(words[-1]))
    return frozenset(names.items())


@cache
def _built_in() -> dict[str, dict[str, str]]:
    text = (files("fedaim.data") / "object_names.txt").read_text(encoding="utf-8")
    rows = (line.split(":") for line in text.splitlines() if not line.startswith("#"))
    return {
        label: {one: many or plural(one) for one, _, many in (name.partition("/") for name in names.split())}
        for label, names in rows
    }
