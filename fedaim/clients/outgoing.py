"""The filter that every outgoing message passes."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from fedaim.errors import FedaimError
from fedaim.eval.scores import FINAL_NUMBERS
from fedaim.federation import protocol
from fedaim.federation.compression import wire_layout
from fedaim.federation.protocol import Reply, Shapes
from fedaim.settings.base import SPLITS
from fedaim.settings.schema import Agreement


@dataclass(frozen=True)
class Allowed:
    tensors: Mapping[str, tuple[tuple[int, ...] | None, str]] = field(default_factory=dict)  # shape, type
    numbers: Collection[str] = ()


class OutgoingFilter:
    """Built from the site's own settings and model. Nothing that the server sends can widen it."""

    def __init__(self, agreement: Agreement, shapes: Shapes, started: Collection[str]) -> None:
        """`shapes` are those of the weights that the site trains. It sends the start of those in `started`."""
        start = {name: shapes[name] for name in started}
        sites = len(agreement.clients)
        blinded = {f"{i}.{part}": (None, "uint8") for i in range(sites) for part in ("setup", *SPLITS)}
        self._allowed = {
            protocol.HELLO: Allowed(wire_layout(start, "float32"), protocol.HELLO_NUMBERS),
            protocol.NOTICE: Allowed(),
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
