"""The server's `Link`, over a Flower Grid."""

import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedaim.federation.protocol import ARRAYS, CONFIG, NUMBERS, fingerprint
from fedaim.server.link import POLL_SECONDS, Link, Request
from fedaim.server.replies import Received
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import Arrays
from fedaim.transport.masked_sum import masked_sum


class GridLink(Link):
    def __init__(self, grid: Grid, nodes: Mapping[str, int], agreement: Agreement) -> None:
        """`nodes` says which node each site is."""
        super().__init__(nodes.keys(), agreement)
        self.grid, self.nodes = grid, nodes
        self._fingerprint = fingerprint(agreement)

    def sessions(self) -> dict[str, str]:
        since = {node.node_id: node.last_activated_at for node in self.grid.get_nodes()}
        return {name: since[node] for name, node in self.nodes.items() if node in since}

    def exchange(self, kind: str, requests: Mapping[str, Request], seconds: float) -> Iterator[tuple[str, Received]]:
        deadline, contents = time.monotonic() + seconds, self._contents(requests)
        waiting = set(requests)
        asked_in: dict[str, str] = {}  # the session in which each site was asked
        ids: dict[str, str] = {}
        while waiting and time.monotonic() < deadline:
            sessions = self.sessions()
            # A site that has reconnected may have lost the request.
            due = [n for n in requests if n in waiting and n in sessions and asked_in.get(n) != sessions[n]]
            for name in due:
                message = Message(contents[name], self.nodes[name], kind, ttl=self.timeout)
                ids = {key: other for key, other in ids.items() if other != name}
                ids |= dict.fromkeys(self.grid.push_messages([message]), name)
                asked_in[name] = sessions[name]
            for reply in self.grid.pull_messages(list(ids)):
                name = ids.pop(reply.metadata.reply_to_message_id)
                waiting.remove(name)
                yield name, as_received(reply)
            if not any(name in sessions for name in ids.values()):
                return
            time.sleep(POLL_SECONDS)

    def masked_sum(
        self, requests: Mapping[str, Request], check: Callable[[set[str]], None]
    ) -> tuple[np.ndarray, dict[str, dict[str, float]]]:
        return masked_sum(self.grid, self.nodes, self._contents(requests), self.timeout, check)

    def _contents(self, requests: Mapping[str, Request]) -> dict[str, RecordDict]:
        distinct = {id(request.arrays): request.arrays for request in requests.values()}
        records = {key: as_record(arrays) for key, arrays in distinct.items()}
        configs = {name: ConfigRecord({"agreement": self._fingerprint, **one.config}) for name, one in requests.items()}
        return {
            name: RecordDict({ARRAYS: records[id(request.arrays)], CONFIG: configs[name]})
            for name, request in requests.items()
        }


def as_record(arrays: Arrays) -> ArrayRecord:
    return ArrayRecord({name: Array(array) for name, array in arrays.items()})


def as_received(reply: Message) -> Received:
    if reply.has_error():
        return Received(error=reply.error.code)
    content = reply.content
    return Received(dict(content.array_records.get(ARRAYS, {})), dict(content.metric_records.get(NUMBERS, {})))
