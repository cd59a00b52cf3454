"""The filter that every outgoing message passes, and the log of what passed."""

import hashlib
import json
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedaim.errors import FedaimError
from fedaim.eval.scores import FINAL_NUMBERS
from fedaim.federation import protocol
from fedaim.federation.compression import wire_layout
from fedaim.federation.protocol import Reply, Shapes
from fedaim.settings.base import SPLITS
from fedaim.settings.schema import Agreement

AUDIT_FORMAT = 1


@dataclass(frozen=True)
class Allowed:
    tensors: Mapping[str, tuple[tuple[int, ...] | None, str]] = field(default_factory=dict)  # shape, type
    numbers: Collection[str] = ()


class OutgoingFilter:
    """Built from the site's own settings and model. Nothing that the server sends can widen it."""

    def __init__(self, agreement: Agreement, shapes: Shapes) -> None:
        decoder = {name: shape for name, shape in shapes.items() if name.startswith(protocol.DECODER_PREFIX)}
        sites = len(agreement.clients)
        blinded = {f"{i}.{part}": (None, "uint8") for i in range(sites) for part in ("setup", *SPLITS)}
        self._allowed = {
            protocol.HELLO: Allowed(wire_layout(decoder, "float32"), protocol.HELLO_NUMBERS),
            protocol.TRAIN: Allowed(wire_layout(shapes, agreement.strategy.precision), protocol.TRAIN_NUMBERS),
            protocol.FINISH: Allowed(numbers=FINAL_NUMBERS),
            protocol.OVERLAP_ASK: Allowed(blinded),
            protocol.OVERLAP_ANSWER: Allowed(blinded),
            protocol.OVERLAP_COUNT: Allowed(numbers=protocol.overlap_numbers(sites)),
        }

    def check(self, kind: str, reply: Reply) -> Reply:
        allowed = self._allowed[kind]
        for name, array in reply.arrays.items():
            if allowed.tensors.get(name) not in ((array.shape, array.dtype.name), (None, array.dtype.name)):
                raise FedaimError(f"The outgoing filter stopped the tensor '{name}'. Nothing was sent.")
        for name, value in reply.numbers.items():
            if name not in allowed.numbers or not isinstance(value, int | float) or not math.isfinite(value):
                raise FedaimError(f"The outgoing filter stopped the value '{name}'. Nothing was sent.")
        return reply


def describe(content: bytes, **facts: Any) -> dict[str, Any]:
    return {**facts, "bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def append_to_audit_log(path: Path, entry: Mapping[str, Any]) -> None:
    """Written before the message leaves; if it cannot be written, the message stays."""
    line = json.dumps({"format": AUDIT_FORMAT, "time": datetime.now(UTC).isoformat("T", "seconds"), **entry})
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # a crash cut the last line short
                    file.write(b"\n")
            file.write(line.encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise FedaimError(f"{path}: cannot be written ({error.strerror}). Free some space.") from None
