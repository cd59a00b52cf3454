"""Settings that earlier releases had. A file that names one gets a warning, and what was stored opens without it."""

from typing import Any

RETIRED = {
    "model": ("adapter", "predictor", "second_opinion", "whole_texts", "encoder_on_regions"),
    "training": ("keep", "home_rounds", "fall_back"),
    "privacy": ("send_lone_parts",),
}
# No file can set it, but stored weights have a row for each concept as their list was then read.
ONLY_STORED = ("features.phrases",)


def retired_from(kind: type) -> tuple[str, ...]:
    return RETIRED.get(kind.__name__.removesuffix("Settings").lower(), ())


def take_retired(settings: dict[str, Any], from_file: bool = False) -> dict[str, Any]:
    """Removes them from a federation's table. Returns their values, by keys such as "model.adapter"."""
    gone = {f"{table}.{key}" for table, keys in RETIRED.items() for key in keys}.union(ONLY_STORED * from_file)
    return {
        f"{name.lower()}.{key}": table.pop(key)
        for name, table in settings.items()
        if isinstance(table, dict)
        for key in list(table)
        if f"{name}.{key}".lower().replace("-", "_") in gone
    }
