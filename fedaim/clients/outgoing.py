"""The filter that every outgoing message passes."""

import math
from collections.abc import Collection, Mapping

from fedaim.clients.disclosures import disclosures
from fedaim.errors import FedaimError
from fedaim.federation import protocol
from fedaim.federation.compression import wire_layout
from fedaim.federation.protocol import Reply, Shapes
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement


class OutgoingFilter:
    """Built from the site's own settings and model. Nothing that the server sends can widen it."""

    def __init__(self, agreement: Agreement, member: Member, shapes: Shapes, started: Collection[str]) -> None:
        """`shapes` are those of the weights that the site trains. It sends the start of those in `started`."""
        blinded = dict.fromkeys(protocol.blinded_tensors(len(agreement.clients)), (None, "uint8"))
        self._tensors: dict[str, Mapping[str, tuple[tuple[int, ...] | None, str]]] = {  # shape, type
            protocol.HELLO: wire_layout({name: shapes[name] for name in started}, "float32"),
            protocol.TRAIN: wire_layout(shapes, agreement.strategy.precision),
            protocol.OVERLAP_ASK: blinded,
            protocol.OVERLAP_ANSWER: blinded,
        }
        self._numbers = {
            (kind, name) for told in disclosures(agreement, member) for kind in told.messages for name in told.numbers
        }

    def check(self, kind: str, reply: Reply) -> Reply:
        allowed = self._tensors.get(kind, {})
        for name, array in reply.arrays.items():
            if allowed.get(name) not in ((array.shape, array.dtype.name), (None, array.dtype.name)):
                raise FedaimError(f"The outgoing filter stopped the tensor '{name}'. Nothing was sent.")
        for name, value in reply.numbers.items():
            if (kind, name) not in self._numbers or not isinstance(value, int | float) or not math.isfinite(value):
                raise FedaimError(f"The outgoing filter stopped the value '{name}'. Nothing was sent.")
        return reply
