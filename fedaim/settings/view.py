"""How measured values become pixels. A model stores this, and sees later images the same way."""

import hashlib
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from fedaim.errors import suggest
from fedaim.settings.base import Settings

# Centre and width, in Hounsfield units.
WINDOWS = {
    "lung": (-600, 1500),
    "mediastinum": (50, 350),
    "soft tissue": (40, 400),
    "abdomen": (40, 400),
    "liver": (30, 150),
    "brain": (40, 80),
    "bone": (400, 1800),
}


def _read_window(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, str) and not re.search(r"\d", value):
        name = " ".join(re.findall(r"[^\W_]+", value.lower()))
        if name not in WINDOWS:
            raise ValueError(f"'{value}' is not the name of a window. {suggest(name, WINDOWS)}")
        return WINDOWS[name]
    if isinstance(value, dict) and len(value) == 2:
        named = {key.lower(): number for key, number in value.items()}
        value = next((named[key] for key in ("centre", "center", "level") if key in named), None), named.get("width")
    try:
        centre, width = map(float, re.split(r"\s*[,/ ]\s*", value.strip()) if isinstance(value, str) else value)
    except (TypeError, ValueError):
        raise ValueError('write a centre and a width, as in [40, 400], or a name such as "lung"') from None
    if width <= 0:
        raise ValueError("its width must be above 0. Write the centre first, as in [-600, 1500]")
    return centre, width


def _read_bands(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, str):
        value = [int(part) if part.isdecimal() else part for part in re.split(r"[,\s]+", value.strip())]
    bands = value if isinstance(value, list | tuple) else [value]
    if len(bands) not in (1, 3) or not all(type(band) is int and band >= 1 for band in bands):
        raise ValueError("write one band, or three for red, green and blue, counted from 1, as in [4, 3, 2]")
    return bands


Window = Annotated[tuple[float, float] | None, BeforeValidator(_read_window)]
Bands = Annotated[tuple[int, ...] | None, BeforeValidator(_read_bands)]


class View(Settings):
    window: Window = None
    bands: Bands = None
    rule: Literal[1, 2] = 2  # 1 is that of releases 0.1 and 0.2

    @property
    def is_earlier(self) -> bool:
        return self.rule == 1

    @property
    def mark(self) -> str:
        """Follows the digest of a file whose pixels depend on the view. Those releases' caches have none."""
        facts = repr((self.rule, self.window, self.bands))
        return "" if self.is_earlier else "+" + hashlib.sha256(facts.encode()).hexdigest()[:12]


DEFAULT_VIEW, EARLIER_VIEW = View(), View(rule=1)
