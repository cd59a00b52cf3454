"""Checkpoints: named arrays and a JSON record in one safetensors file, written atomically."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedaim.errors import FedaimError
from fedaim.storage.files import check_version, write_atomically

FORMAT = 1
Arrays = dict[str, np.ndarray]


def save_checkpoint(path: Path, parts: Mapping[str, Arrays], record: Mapping[str, Any]) -> None:
    arrays = {f"{part}/{name}": array for part, named in parts.items() for name, array in named.items()}
    write_atomically(path, save(arrays, {"record": json.dumps({"format": FORMAT, **record})}))


def load_checkpoint(path: Path) -> tuple[dict[str, Arrays], dict[str, Any]]:
    """A part that was saved empty is absent."""
    parts: dict[str, Arrays] = {}
    try:
        with safe_open(path, "numpy") as file:
            record = json.loads(file.metadata()["record"])
            check_version(record, FORMAT, path)
            for key in file.offset_keys():
                part, _, name = key.rpartition("/")
                parts.setdefault(part, {})[name] = file.get_tensor(key)
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise FedaimError(
            f"{path}: is damaged ({error}). Restore it from a copy, or start again in a new folder."
        ) from None
    return parts, record
