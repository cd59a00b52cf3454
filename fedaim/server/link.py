"""Talks to sites by name over a Flower Grid, with a timeout, and asks again after a site reconnects."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedaim.federation.protocol import ARRAYS, CONFIG, NOTICE, REPLY_UNUSABLE, fingerprint
from fedaim.machine.terminal import log
from fedaim.server.replies import BadReply
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import Arrays

POLL_SECONDS, NOTICE_SECONDS = 0.1, 10
T = TypeVar("T")


class Link:
    def __init__(self, grid: Grid, nodes: Mapping[str, int], agreement: Agreement) -> None:
        """`nodes` comes from the registered keys, never from what a site says of itself."""
        self.grid, self.nodes, self.timeout = grid, nodes, agreement.faults.timeout
        self.quorum = math.ceil(round(agreement.faults.quorum * len(nodes), 6))
        self._fingerprint = fingerprint(agreement)

    def sessions(self) -> dict[str, str]:
        """The sites that are online, and since when."""
        since = {node.node_id: node.last_activated_at for node in self.grid.get_nodes()}
        return {name: since[node] for name, node in self.nodes.items() if node in since}

    def wait_for(self, names: Collection[str], seconds: float) -> None:
        deadline, shown = time.monotonic() + seconds, None
        while (absent := sorted(set(names) - self.sessions().keys())) and time.monotonic() < deadline:
            if absent != shown:
                log.info("Waiting for %s", ", ".join(shown := absent))
            time.sleep(POLL_SECONDS)

    def wait_for_any(self, names: Collection[str], seen: Mapping[str, str], seconds: float) -> dict[str, str]:
        """The sessions of those who are online, and not in a session `seen` before. Empty after `seconds`."""
        deadline, shown = time.monotonic() + seconds, False
        while True:
            fresh = {
                name: since for name, since in self.sessions().items() if name in names and seen.get(name) != since
            }
            if fresh or not names or time.monotonic() >= deadline:
                return fresh
            if not shown:
                log.info("Waiting for %s", ", ".join(names))
            shown = True
            time.sleep(POLL_SECONDS)

    def content(self, arrays: Arrays | ArrayRecord | None = None, **config: Any) -> RecordDict:
        record = arrays if isinstance(arrays, ArrayRecord) else as_record(arrays or {})
        return RecordDict({ARRAYS: record, CONFIG: ConfigRecord({"agreement": self._fingerprint, **config})})

    def ask(self, kind: str, requests: Mapping[str, RecordDict], read: Callable[[str, Message], T]) -> dict[str, T]:
        """What `read` makes of each reply, in the order of `requests`. The other sites are named in the log."""
        answers, refused, unaware = {}, set(), []
        for name, reply in self._exchange(kind, requests, self.timeout):
            try:
                answers[name] = read(name, reply)
            except BadReply as fault:
                log.warning("%s %s.", name, fault)
                refused.add(name)
                if not reply.has_error():
                    unaware.append(name)
        for name in requests.keys() - answers.keys() - refused:
            log.warning("%s did not answer.", name)
        self.notify(unaware, REPLY_UNUSABLE)
        return {name: answers[name] for name in requests if name in answers}

    def notify(self, names: Collection[str], notice: int) -> None:
        """Tell sites why they were left out."""
        for _ in self._exchange(NOTICE, {name: self.content(notice=notice) for name in names}, NOTICE_SECONDS):
            pass

    def _exchange(self, kind: str, requests: Mapping[str, RecordDict], seconds: float) -> Iterator[tuple[str, Message]]:
        deadline = time.monotonic() + seconds
        waiting = set(requests)
        asked_in: dict[str, str] = {}  # the session in which each site was asked
        ids: dict[str, str] = {}
        while waiting and time.monotonic() < deadline:
            sessions = self.sessions()
            # A site that has reconnected may have lost the request.
            due = [n for n in requests if n in waiting and n in sessions and asked_in.get(n) != sessions[n]]
            for name in due:
                message = Message(requests[name], self.nodes[name], kind, ttl=self.timeout)
                ids = {key: other for key, other in ids.items() if other != name}
                ids |= dict.fromkeys(self.grid.push_messages([message]), name)
                asked_in[name] = sessions[name]
            for reply in self.grid.pull_messages(list(ids)):
                name = ids.pop(reply.metadata.reply_to_message_id)
                waiting.remove(name)
                yield name, reply
            if not any(name in sessions for name in ids.values()):
                return
            time.sleep(POLL_SECONDS)


def as_record(arrays: Arrays) -> ArrayRecord:
    return ArrayRecord({name: Array(array) for name, array in arrays.items()})
