"""All that the server knows of the way to its sites. `fedaim.transport` carries the messages."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from fedaim.federation.protocol import NOTICE, REPLY_UNUSABLE
from fedaim.machine.terminal import log
from fedaim.server.replies import BadReply, Received
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import Arrays

POLL_SECONDS, NOTICE_SECONDS = 0.1, 10
T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    arrays: Arrays = field(default_factory=dict)  # requests that hold the same dict share one encoding of it
    config: dict[str, Any] = field(default_factory=dict)


class Link(ABC):
    def __init__(self, sites: Collection[str], agreement: Agreement) -> None:
        self.sites, self.timeout = sites, agreement.faults.timeout
        self.quorum = math.ceil(round(agreement.faults.quorum * len(sites), 6))

    @abstractmethod
    def sessions(self) -> dict[str, str]:
        """The sites that are online, and since when."""

    @abstractmethod
    def exchange(self, kind: str, requests: Mapping[str, Request], seconds: float) -> Iterator[tuple[str, Received]]:
        """Replies as they come, for at most so many seconds. A site that reconnects is asked again."""

    @abstractmethod
    def masked_sum(
        self, requests: Mapping[str, Request], check: Callable[[set[str]], None]
    ) -> tuple[np.ndarray, dict[str, dict[str, float]]]:
        """The sum of the sites' vectors, and the numbers of each site in it. Raises RoundFailed if there is none.

        `check` is given those sites before the sum is unmasked, and may raise.
        """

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

    def ask(self, kind: str, requests: Mapping[str, Request], read: Callable[[str, Received], T]) -> dict[str, T]:
        """What `read` makes of each reply, in the order of `requests`. The other sites are named in the log."""
        answers, refused, unaware = {}, set(), []
        for name, reply in self.exchange(kind, requests, self.timeout):
            try:
                answers[name] = read(name, reply)
            except BadReply as fault:
                log.warning("%s %s.", name, fault)
                refused.add(name)
                if reply.error is None:
                    unaware.append(name)
        for name in requests.keys() - answers.keys() - refused:
            log.warning("%s did not answer.", name)
        self.notify(unaware, REPLY_UNUSABLE)
        return {name: answers[name] for name in requests if name in answers}

    def notify(self, names: Collection[str], notice: int) -> None:
        """Tell sites why they were left out."""
        for _ in self.exchange(NOTICE, {name: Request(config={"notice": notice}) for name in names}, NOTICE_SECONDS):
            pass
