"""The one way to save and restore state: each piece gives arrays and JSON values, and one file holds them all."""

import json
import shutil
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from fedaim.errors import FedaimError
from fedaim.machine.terminal import log
from fedaim.storage.files import drafted, write_atomically
from fedaim.storage.formats import CHECKPOINT, NewerFormat, Stored

Arrays = dict[str, np.ndarray]


@dataclass
class State:
    """What a piece saves. By itself it is the simplest piece."""

    arrays: Arrays = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)

    def state(self) -> "State":
        return self

    def restore(self, state: "State") -> None:
        self.arrays, self.values = state.arrays, state.values


class Stateful(Protocol):
    def state(self) -> State: ...

    def restore(self, state: State) -> None:
        """A piece that the file lacks is given an empty state."""


class Checkpoint:
    """Written twice, with a checksum, so that one damaged, missing or outdated copy costs nothing."""

    def __init__(self, path: Path, pieces: Mapping[str, Stateful]) -> None:
        self.path, self.spare, self.pieces = path, path.with_name(path.name + ".spare"), pieces
        self._saves = 0

    def save(self, beside_model: bool = False) -> None:
        """With `beside_model`, the weights that the site's finished model has too are left to its file."""
        states = {name: piece.state() for name, piece in self.pieces.items()}
        arrays = {f"{name}/{key}": array for name, state in states.items() for key, array in state.arrays.items()}
        self._saves += 1
        record = CHECKPOINT.stamp({"saves": self._saves, "values": {n: s.values for n, s in states.items()}})
        finished = _finished_weights(self.path) if beside_model else {}
        if in_model := [name for name, a in finished.items() if name in arrays and np.array_equal(a, arrays[name])]:
            record["in_model"] = in_model
        header = {"record": json.dumps(record | {"checksum": _checksum(record, arrays)})}
        content = save(
            {name: array for name, array in arrays.items() if name not in record.get("in_model", ())}, header
        )
        write_atomically(self.path, content)
        with drafted(self.spare, sync=False) as draft:
            shutil.copyfile(self.path, draft)

    def restore(self) -> bool:
        """False if nothing has been saved."""
        if (stored := self._newest_sound_copy()) is None:
            return False
        self._saves = stored["saves"]
        for name, piece in self.pieces.items():
            own = {k.removeprefix(f"{name}/"): a for k, a in stored["arrays"].items() if k.startswith(f"{name}/")}
            piece.restore(State(own, stored["values"].get(name, {})))
        return True

    def drop_spare(self) -> None:
        """Once no more training depends on it."""
        self.spare.unlink(missing_ok=True)

    def _newest_sound_copy(self) -> Stored | None:
        copies, faults = {}, []
        for path in (path for path in (self.path, self.spare) if path.exists()):
            try:
                copies[path] = _read(path)
            except NewerFormat:
                raise
            except FedaimError as fault:
                faults.append(fault)
        if not copies and faults:
            raise faults[0]
        newest = max(copies, key=lambda path: copies[path]["saves"], default=None)
        if newest == self.spare:
            log.warning("%s: is damaged, missing or outdated. Going on from its spare copy.", self.path)
        return copies[newest] if newest else None


def saved_values(path: Path) -> dict[str, dict[str, Any]]:
    """Each piece's JSON values, quickly: the arrays are neither read nor checked. Empty if nothing has been saved."""
    if not path.exists():
        return {}
    try:
        with safe_open(path, "numpy") as file:
            return CHECKPOINT.upgrade(json.loads(file.metadata()["record"]) | {"arrays": {}}, path)["values"]
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise FedaimError(f"{path}: is damaged ({error}). Resume the run to mend it, or restore a copy.") from None


def _finished_weights(checkpoint: Path) -> Arrays:
    site = checkpoint.name.removesuffix(".spare").removesuffix(".safetensors")
    path = checkpoint.parents[1] / "clients" / site / "model.safetensors"
    try:
        return {f"model/{name}": array for name, array in load_file(path).items()}
    except (SafetensorError, OSError) as error:
        raise FedaimError(f"{path}: is missing or damaged ({error}). Restore it from a copy.") from None


def _checksum(record: Mapping[str, Any], arrays: Arrays) -> int:
    checksum = zlib.crc32(json.dumps(record).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, zlib.crc32(name.encode(), checksum))
    return checksum


def _read(path: Path) -> Stored:
    try:
        with safe_open(path, "numpy") as file:
            record = dict(json.loads(file.metadata()["record"]))
            arrays = {key: file.get_tensor(key) for key in file.offset_keys()}
        if in_model := record.get("in_model"):
            finished = _finished_weights(path)
            arrays |= {name: finished[name] for name in in_model}
        stored = CHECKPOINT.upgrade(record | {"arrays": arrays}, path)
        if record["format"] > 1 and record.pop("checksum") != _checksum(record, arrays):
            raise ValueError("its checksum is wrong")
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise FedaimError(
            f"{path}: is damaged ({error}). Restore it from a copy, or start again in a new folder."
        ) from None
    return stored
