"""A Flower Grid whose nodes are ClientApps in this process: no port and no daemon."""

import uuid
from collections.abc import Callable, Iterable, Mapping

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.supercore.run import Run

from fedaim.transport.grid import BaseGrid, name_message


class LocalGrid(BaseGrid):
    def __init__(self, apps: Mapping[str, Callable[[Message, Context], Message]]) -> None:
        self.set_run(Run.create_empty(1))
        self.nodes = {name: node for node, name in enumerate(apps, 2)}  # the server is node 1
        self._apps = {node: apps[name] for name, node in self.nodes.items()}
        self._contexts = {node: Context(1, node, {}, RecordDict(), {}) for node in self._apps}
        self._replies: dict[str, Message] = {}

    def get_node_ids(self) -> Iterable[int]:
        return list(self._apps)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        for message in messages:
            ids.append(name_message(message, uuid.uuid4().hex))
            # Flower's SecAgg+ gives all nodes one record of settings, and each node consumes it.
            configs = {name: ConfigRecord(dict(record)) for name, record in message.content.config_records.items()}
            message.content = RecordDict({**message.content, **configs})
            node = message.metadata.dst_node_id
            self._replies[ids[-1]] = self._apps[node](message, self._contexts[node])
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(key) for key in message_ids]
