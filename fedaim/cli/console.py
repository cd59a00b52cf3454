"""Terminal output. Users' text is printed as text: no markup, no control characters."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Table
from rich.text import Text

from fedaim.machine.terminal import stderr, stdout
from fedaim.settings.catalog import main_metric

if TYPE_CHECKING:
    from fedaim.eval.results import Assessment
    from fedaim.settings.schema import Agreement

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(value: object, style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(value)), style)


def say(message: object) -> None:
    stdout.print(plain(message), soft_wrap=True)


def tell(message: object, style: str = "") -> None:
    """Progress, warnings and errors go to standard error."""
    stderr.print(plain(message, style), soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    table = Table(box=box.SIMPLE_HEAD, title=plain(title) if title else None, title_justify="left")
    for header in headers:
        table.add_column(plain(header), overflow="fold")
    for row in rows:
        table.add_row(*(plain(f"{cell:.2f}" if isinstance(cell, float) else cell) for cell in row))
    stdout.print(table)


def print_scores(scores: Mapping[str, float], as_json: bool = False, title: str = "") -> None:
    if as_json:
        print_json(dict(scores))
    elif scores:
        print_table(list(scores), [list(scores.values())], title)


def beside_floor(task: str, scores: Mapping[str, float], floor: float | None) -> Mapping[str, float]:
    main = main_metric(task)
    return scores if floor is None or main not in scores else {main: scores[main], "no image": floor, **scores}


def print_slices(assessment: "Assessment") -> None:
    if labels := [(name, one) for name, one in assessment.labels.items() if one.in_mean]:
        rows: list[tuple[object, ...]] = [
            (name, one.positives, one.AUROC or "", one.recall, one.precision, one.F1) for name, one in labels
        ]
        print_table(["", "samples", "AUROC", "recall", "precision", "F1"], rows)
    for title, slices in [("kind of question", assessment.questions), *assessment.columns.items()]:
        rows = [(value, one.samples, one.score, one.floor) for value, one in slices.items()]
        width = 3 if assessment.floor is None else 4
        if rows:
            print_table([title, "samples", "score", "no image"][:width], [row[:width] for row in rows])


def tell_epsilon(agreement: "Agreement") -> None:
    if agreement.privacy.adds_noise:
        from fedaim.clients.privacy import forecast

        sentence, is_weak = forecast(agreement) or ("", False)
        tell("Warning: " * is_weak + sentence, "yellow" * is_weak)
