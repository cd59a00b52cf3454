"""Saves a Flower strategy's attributes, such as its momentum, as arrays and JSON. Nothing is pickled."""

import json
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.serverapp.strategy import Strategy

from fedaim.storage.checkpoints import Arrays

_OUTLINE = "outline"


class _CannotSave(Exception):
    pass


def saved_state(strategy: Strategy) -> tuple[Arrays, list[str]]:
    """And the attributes that could not be saved. Functions are left out: the constructor makes them again."""
    arrays: Arrays = {}
    unsaved: list[str] = []

    def outline(value: Any) -> Any:
        """A plain value, or [kind, content]."""
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            arrays[key := str(len(arrays))] = np.array(value, order="C")
            return ["array" if isinstance(value, np.ndarray) else "scalar", key]
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Array):
            return ["Array", outline(value.numpy())]
        if type(value) in (list, tuple, set):
            return [type(value).__name__, [outline(item) for item in value]]
        if type(value) in (dict, ArrayRecord):
            return [type(value).__name__, [outline(pair) for pair in value.items()]]
        raise _CannotSave

    def attributes(of: Strategy) -> dict[str, Any]:
        found = {}
        for name, value in vars(of).items():
            try:
                found[name] = attributes(value) if isinstance(value, Strategy) else outline(value)
            except _CannotSave:
                unsaved.extend([] if callable(value) else [name])
        return found

    arrays[_OUTLINE] = np.frombuffer(json.dumps(attributes(strategy)).encode(), np.uint8)
    return arrays, unsaved


def restore_state(strategy: Strategy, arrays: Arrays) -> None:
    def value_of(outline: Any) -> Any:
        if not isinstance(outline, list):
            return outline
        kind, content = outline
        if kind in ("array", "scalar"):
            return arrays[content].copy() if kind == "array" else arrays[content][()]
        if kind == "Array":
            return Array(value_of(content))
        items = [value_of(item) for item in content]
        containers: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "dict": dict}
        return ArrayRecord(dict(items)) if kind == "ArrayRecord" else containers[kind](items)

    def fill(target: Strategy, attributes: dict[str, Any]) -> None:
        for name, outline in attributes.items():
            if isinstance(outline, dict):  # a strategy that this one wraps
                fill(getattr(target, name), outline)
            else:
                vars(target)[name] = value_of(outline)

    fill(strategy, json.loads(arrays[_OUTLINE].tobytes()))
