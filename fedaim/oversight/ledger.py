"""Sorts every byte and number of a site's log into the kinds of thing that the agreement lets it send."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime

from fedaim.clients.audit import Entry
from fedaim.clients.disclosures import ERRORS, MASKING_KEYS, RECEIPTS, SERVER, Disclosure, disclosures
from fedaim.eval.pages import counted, listed
from fedaim.federation import protocol
from fedaim.federation.parts import Part, Parts
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement

# Flower's names in a masked update.
_MASKED_VECTOR, _EXAMPLES = "masked_params", "num_examples"
UNEXPLAINED = Disclosure(
    "Not explained by the agreement",
    "Never",
    "Unknown. The log lists something that this run's settings do not let a site send. Read the log before you sign.",
)


@dataclass
class Item:
    """One kind of thing, and how much of it has left."""

    name: str
    to: str
    when: str
    reveals: str
    messages: int = 0
    bytes: int = 0
    first: datetime | None = None
    last: datetime | None = None


@dataclass(frozen=True)
class Values:
    """The counts and scores in one message."""

    time: datetime
    item: str
    round: int | None
    numbers: dict[str, float | None] = field(default_factory=dict)


class Ledger:
    def __init__(self, agreement: Agreement, parts: Parts, member: Member, entries: Iterable[Entry] = ()) -> None:
        self._site, self._parts = member.name, parts
        own = [part for part in parts if member.name in part.trainers]
        self._starts = {part: _start_of(part) for part in own if part.starts_at_site}
        masked = parts.sent_by(member.name, masked=True)
        self._masked = _masked(masked, member.name) if masked else None
        self._changes = {part: _changes_to(part, member.name) for part in own if not part.is_masked}
        self._others = list(disclosures(agreement, member))
        weights = [*filter(None, [self._masked]), *self._changes.values(), *self._starts.values()]
        self._items = {kind.name: _item(kind) for kind in (*weights, *self._others)}
        self.values: list[Values] = []
        for entry in entries:
            self._enter(entry)

    @property
    def items(self) -> list[Item]:
        """All that may leave, whether or not it has."""
        return list(self._items.values())

    def _enter(self, entry: Entry) -> None:
        sizes: dict[str, int] = {}
        numbers: dict[str, dict[str, float | None]] = {}
        for kind, size, number in self._contents(entry):
            self._items.setdefault(kind.name, _item(kind))
            sizes[kind.name] = sizes.get(kind.name, 0) + size
            if number:
                numbers.setdefault(kind.name, {}).update(number)
        for name, size in (sizes or {RECEIPTS.name: 0}).items():
            item = self._items[name]
            item.messages, item.bytes = item.messages + 1, item.bytes + size
            item.first, item.last = item.first or entry.time, entry.time
        self.values += [Values(entry.time, name, entry.round, given) for name, given in numbers.items()]

    def _contents(self, entry: Entry) -> Iterator[tuple[Disclosure, int, dict[str, float | None]]]:
        if entry.error is not None:
            yield ERRORS, 0, {"code": entry.error}
        for name, tensor in entry.tensors.items():
            yield self._kind_of_tensor(entry.type, name), tensor.bytes, {}
        numbers = dict(entry.numbers)
        for name, payload in entry.masking.items():
            if self._masked is None:
                yield UNEXPLAINED, payload.bytes, {}
                continue
            yield self._masked if _MASKED_VECTOR in entry.masking else MASKING_KEYS, payload.bytes, {}
            numbers.pop(_EXAMPLES, None)  # always 1
            if name in protocol.TRAIN_NUMBERS:
                numbers.setdefault(name, None)  # older logs list these among the masking
        for name, value in numbers.items():
            fits = (kind for kind in self._others if entry.type in kind.messages and name in kind.numbers)
            yield next(fits, UNEXPLAINED), 0, {name: value}

    def _kind_of_tensor(self, message: str, name: str) -> Disclosure:
        weights = {protocol.TRAIN: self._changes, protocol.HELLO: self._starts}.get(message, {})
        if (part := self._parts.of(self._site, name)) in weights:
            return weights[part]
        return next((kind for kind in self._others if message in kind.messages and name in kind.tensors), UNEXPLAINED)


def _item(kind: Disclosure) -> Item:
    return Item(kind.name, kind.to, kind.when, kind.reveals)


def _changes_to(part: Part, site: str) -> Disclosure:
    return Disclosure(f"Changes to weights: {part.name}", "Each round", part.reveals, _readers(part, site))


def _start_of(part: Part) -> Disclosure:
    reveals = "Nothing of the data: they are the weights before any training."
    return Disclosure(f"Untrained weights: {part.name}", "On joining", reveals)


def _masked(parts: list[Part], site: str) -> Disclosure:
    """One vector holds them all, so the log cannot tell their bytes apart."""
    each = " ".join(f"From {part.name}: {part.reveals}" for part in parts)
    others = set().union(*(part.receivers for part in parts)) - {site}
    return Disclosure(
        f"Masked changes to weights: {listed(part.name for part in parts)}",
        "Each round",
        f"A server that follows the protocol reads only the sum over sites, which can still reveal this. {each}",
        f"{SERVER}; the average goes to {_named(others)}",
    )


def exposed_to(parts: Parts, site: str) -> list[str]:
    """The other sites that can each work out some of this one's changes from what the server sends them."""
    own = [part for part in parts if site in part.trainers and len(part.trainers) <= 2]
    return sorted({other for part in own for other in (part.trainers - {site} or part.receivers - {site})})


def _readers(part: Part, site: str) -> str:
    if not (others := part.receivers - {site}):
        return SERVER
    if len(part.trainers) == 1:
        return f"{SERVER}, and through it {_named(others)}. No other site's changes are averaged with them"
    if len(part.trainers) == 2:
        (other,) = part.trainers - {site}
        return f"{SERVER}; the average goes to {_named(others)}. From it, {other} can work out this site's changes"
    return f"{SERVER}; the average goes to {_named(others)}"


def _named(sites: Iterable[str]) -> str:
    names = sorted(sites)
    return listed(names) if len(names) <= 4 else counted(len(names), "other site")
