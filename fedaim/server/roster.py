"""Who can take part now. A site is greeted whenever it connects, as it may have changed while it was away."""

from collections import Counter
from dataclasses import dataclass

from fedaim.errors import FedaimError
from fedaim.federation.parts import Part, Parts
from fedaim.federation.protocol import AFRESH, AHEAD, EXTRACTOR_NUMBERS, HELLO, HELLO_NUMBERS, OTHER_FEATURES
from fedaim.machine.terminal import log
from fedaim.server import replies
from fedaim.server.link import Link, Request
from fedaim.server.outcome import RoundFailed
from fedaim.server.overlap import private_overlaps
from fedaim.server.replies import BadReply, Received
from fedaim.server.state import ServerState
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import Arrays


@dataclass
class Greeting:
    extractor: dict[str, int]  # empty from a site that does not use aimNet
    images: int
    start: Arrays  # the untrained weights of its own parts, if the server lacked them
    overlaps_checked: bool | None  # None: it cannot check them
    asks_afresh: bool = False
    session: str = ""
    is_admitted: bool | None = None  # None: not decided yet


class Roster:
    def __init__(self, agreement: Agreement, parts: Parts, link: Link, state: ServerState) -> None:
        self.agreement, self.parts, self.link, self.state = agreement, parts, link, state
        self._members = {member.name: member for member in agreement.clients if member.name in link.sites}
        self._greetings: dict[str, Greeting] = {}
        self._ahead: set[str] = set()
        self.tells_of_joining = True

    def present(self) -> list[Member]:
        """The sites that are online and admitted."""
        self._greet()
        if any(g.asks_afresh for g in self._greetings.values()) and self.state.start_afresh(self.agreement, self.parts):
            log.info("A site has withdrawn data, so this run starts afresh, without the earlier weights.")
            self._greetings = {}  # each must hear of it, and may have to send its untrained weights again
            self._greet()
        if not self.state.extractor:
            self._agree_on_extractor()
        for name, greeting in self._greetings.items():
            if greeting.is_admitted is None:
                self._decide_on(name, greeting)
        return [m for name, m in self._members.items() if name in self._greetings and self._greetings[name].is_admitted]

    def check_overlaps(self, present: list[Member]) -> None:
        """Among all who can, whenever one of them has not been checked."""
        able = [member for member in present if self._greetings[member.name].overlaps_checked is not None]
        is_due = self.state.overlaps is None or not all(self._greetings[m.name].overlaps_checked for m in able)
        if is_due:
            self.state.overlaps = private_overlaps(self.link, self.agreement, able, self.state.overlaps or [])
            for member in able:
                self._greetings[member.name].overlaps_checked = True

    def _greet(self) -> None:
        online = self.link.sessions()
        self._greetings = {name: g for name, g in self._greetings.items() if online.get(name) == g.session}
        requests = {
            name: Request(config={"start": bool(self._unstarted(name)), **self.state.progress_of(name)})
            for name in online
            if name not in self._greetings
        }
        for name, greeting in self.link.ask(HELLO, requests, self._read).items():
            greeting.session, self._greetings[name] = online[name], greeting
        if len(self._members) - len(self._ahead) < self.link.quorum:
            raise FedaimError(
                f"{', '.join(sorted(self._ahead))} have trained beyond round {self.state.round + 1}, which this server "
                "would begin with: it has lost rounds. Restore its folder from a copy, or start a new run everywhere."
            )

    def _unstarted(self, name: str) -> list[Part]:
        own = (part for part in self.parts if part.starts_at_site and name in part.trainers)
        return [part for part in own if part.group not in self.state.weights]

    def _read(self, name: str, message: Received) -> Greeting:
        self._ahead.discard(name)
        if message.error == AHEAD:
            self._ahead.add(name)
        numbers = {key: int(value) for key, value in replies.read_numbers(message, (*HELLO_NUMBERS, AFRESH)).items()}
        if not 1 <= (images := numbers.get("images", 1)) <= replies.MAX_IMAGES:
            raise BadReply(f"claims {images:,} training images")
        extractor = {}
        if self._members[name].on_aimnet:
            extractor = {key: value for key, value in numbers.items() if key in EXTRACTOR_NUMBERS}
            replies.check_extractor(extractor, self.agreement.features.grid)
        start = replies.check_values(replies.read_arrays(message))
        is_asked_for = {self.parts.of(name, tensor) for tensor in start} == set(self._unstarted(name))
        if not is_asked_for or not all(map(replies.is_tensor_name, start)):
            raise BadReply("sent other tensors than the agreed ones")
        checked = numbers.get("overlaps_checked")
        return Greeting(extractor, images, start, None if checked is None else bool(checked), AFRESH in numbers)

    def _agree_on_extractor(self) -> None:
        """By the most sites and not by the first, so that one mistake cannot lock the others out."""
        votes = Counter(tuple(sorted(g.extractor.items())) for g in self._greetings.values() if g.extractor)
        if not votes:
            return
        (chosen, most), *others = votes.most_common()
        indifferent = len(self._greetings) - votes.total()
        if most + indifferent >= self.link.quorum and not (others and others[0][1] == most):
            self.state.extractor = dict(chosen)
            self.state.start_aimnet(self.agreement, self.parts)
        elif others:
            camps = ([name for name, g in self._greetings.items() if g.extractor == dict(vote)] for vote in votes)
            listed = " against ".join(", ".join(camp) for camp in camps)
            raise RoundFailed(f"the sites have different backbone weights or concept words ({listed})")
        else:
            raise RoundFailed(self.too_few(list(self._greetings)))

    def _decide_on(self, name: str, greeting: Greeting) -> None:
        greeting.is_admitted = greeting.extractor in ({}, self.state.extractor)
        if not greeting.is_admitted:
            log.warning("%s has other backbone weights or concept words than the other sites, and is refused.", name)
            self.link.notify([name], OTHER_FEATURES)
            return
        for part in self._unstarted(name):
            self.state.start_group(
                part.group, {k: a for k, a in greeting.start.items() if self.parts.of(name, k) == part}
            )
        greeting.start = {}
        if self.tells_of_joining:
            log.info("%s has joined.", name)
        self.state.images[name] = greeting.images

    def too_few(self, usable: list[str], asked: list[str] | None = None, quorum: int | None = None) -> str:
        """Of all the sites, unless only some were `asked`."""
        missing = ", ".join(name for name in asked or self._members if name not in usable)
        return f"it needs {quorum or self.link.quorum} sites and has {len(usable)}, without {missing}"
