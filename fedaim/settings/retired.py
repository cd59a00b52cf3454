"""Settings that earlier releases had, and whose parts are gone."""

from typing import Any

from fedaim.settings.model import ModelSettings, TrainingSettings

RETIRED = {"model": ("adapter", "predictor", "second_opinion"), "training": ("keep", "home_rounds", "fall_back")}


def retired_from(kind: type) -> tuple[str, ...]:
    return RETIRED["model"] if kind is ModelSettings else RETIRED["training"] if kind is TrainingSettings else ()


def take_retired(settings: dict[str, Any]) -> dict[str, Any]:
    """Removes them from a federation's table. Returns their values, by keys such as "model.adapter"."""
    return {
        f"{name.lower()}.{key}": table.pop(key)
        for name, table in settings.items()
        if isinstance(table, dict)
        for key in list(table)
        if key.lower().replace("-", "_") in RETIRED.get(name.lower(), ())
    }
