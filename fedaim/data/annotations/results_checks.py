"""Signs that a file of predictions would be scored by the wrong column, or in the wrong order."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from fedaim.data.annotations.columns import fold
from fedaim.data.annotations.results_rows import names_a_prediction
from fedaim.data.samples import Sample
from fedaim.errors import FedaimError
from fedaim.machine.terminal import log

COPIED = 0.98  # the share of rows in which a column that is a copy of the references equals them
_ABOUT_A_PREDICTION = re.compile(
    r"(id|idx|index|name|path|file|url|type|category|split|seed|version|time|timestamp|date|latency|seconds|ms|tokens?"
    r"|score|confidence|prob|probs|probability|correct|reason|metadata|prompt|instruction|question|query|input)$"
    r"|^(model|method|run|image|img|photo|picture)?$"
)


class Predicted(NamedTuple):
    sample: Sample
    text: str
    fields: dict[str, Any]


def check_not_the_truth(path: Path, found: Sequence[Predicted], text_field: str) -> None:
    """Many tools save each reference beside its prediction, and under the more usual header."""
    header = found[0].fields.get("header", "")
    if not _is_copy([one.text for one in found], found):
        return
    columns = {name: cells for name, cells in _columns(found).items() if any(cells)}
    copies = [name for name, cells in columns.items() if _is_copy(cells, found)]
    others = [name for name in columns if name not in copies and not _ABOUT_A_PREDICTION.search(fold(name))]
    suspects = [name for name in others if names_a_prediction(name)]
    if not copies and "pred" not in fold(header):
        suspects += [name for name in others if not any(name in one.sample.columns for one in found)]
    if suspects:
        raise FedaimError(
            f"{path}: its column '{header}' is a copy of the references, and '{suspects[0]}' may hold the predictions. "
            f"Name the one to score, as in --results-column {text_field}={suspects[0]}"
        )
    if others and not names_a_prediction(header):
        log.warning(
            "%s: its column '%s' equals the references. If another holds the predictions, such as '%s', name it with "
            "--results-column.",
            *(path, header, others[0]),
        )


def check_order(path: Path, found: Sequence[Predicted], id_field: str) -> None:
    """Rows that were paired by their order may hold something that says that they are in another."""
    samples = [one.sample for one in found]
    keys = [[str(number) for number in range(first, first + len(found))] for first in (0, 1)]
    keys += [[str(s.id) for s in samples], [s.question for s in samples], [s.image for s in samples]]
    keys += [[PurePosixPath(s.image).stem for s in samples]]
    keys += [[s.columns.get(name, "") for s in samples] for name in samples[0].columns]
    keys = [[_text(value) for value in key] for key in keys]
    for name, cells in _columns(found).items():
        if cells not in keys and any(sorted(cells) == sorted(key) for key in keys):
            raise FedaimError(
                f"{path}: has no ids, and its column '{name}' shows that its order is not that of the references. "
                f"Add a column '{id_field}', or name one with --results-column {id_field}=HEADER"
            )


def _columns(found: Sequence[Predicted]) -> dict[str, list[str]]:
    names = dict.fromkeys(name for one in found for name in one.fields.get("cells", ()))
    return {name: [_text(one.fields.get("cells", {}).get(name)) for one in found] for name in names}


def _is_copy(texts: Sequence[str], found: Sequence[Predicted]) -> bool:
    same = sum(_text(text) in map(_text, one.sample.references) for text, one in zip(texts, found, strict=True))
    return same >= COPIED * len(found)


def _text(cell: Any) -> str:
    cell = cell[0] if isinstance(cell, list) and cell else cell
    return "" if cell is None or isinstance(cell, list | dict) else " ".join(str(cell).casefold().split())
