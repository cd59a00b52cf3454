"""Fills the templates. A page needs no other file and runs no script."""

import re
from collections.abc import Iterable
from functools import cache
from html import unescape
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from rich.filesize import decimal


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


def listed(items: Iterable[str]) -> str:
    """As in "a, b and c"."""
    *first, last = list(items) or [""]
    return f"{', '.join(first)} and {last}" if first else last


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("fedaim.eval"),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {
        "size": lambda count: decimal(int(count)),
        "points": lambda score: "–" if score is None else f"{score:.1f}",
        "change": lambda score: f"{score:+.1f}".replace("-", "−"),
        "markdown": lambda text: re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(text.split())),
        "css_text": lambda text: re.sub("[^A-Za-z0-9]", lambda match: f"\\{ord(match[0]):06x}", unescape(text)),
        "listed": listed,
        "counted": counted,
    }
    return templates
