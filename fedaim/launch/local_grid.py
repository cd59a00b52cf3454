"""A Flower Grid whose nodes are ClientApps in this process: no port and no daemon."""

import uuid
from collections.abc import Iterable, Mapping

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

RUN_ID = SERVER_NODE = 1


class LocalGrid(Grid):
    def __init__(self, apps: Mapping[int, ClientApp]) -> None:
        self._apps = apps
        self._contexts = {node: Context(RUN_ID, node, {}, RecordDict(), {}) for node in apps}
        self._replies: dict[str, Message] = {}
        self._run = Run.create_empty(RUN_ID)

    def serve(self, app: ServerApp) -> None:
        # Flower stamps each new message with these.
        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, RUN_ID, SERVER_NODE
        app(self, Context(RUN_ID, SERVER_NODE, {}, RecordDict(), {}))

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return list(self._apps)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        for message in messages:
            ids.append(uuid.uuid4().hex)
            message.metadata.__dict__["_message_id"] = ids[-1]
            node = message.metadata.dst_node_id
            # Flower's SecAgg+ gives all nodes one record of settings, and each node consumes it.
            for name, record in list(message.content.config_records.items()):
                message.content = RecordDict({**message.content, name: type(record)(dict(record))})
            self._replies[ids[-1]] = self._apps[node](message, self._contexts[node])
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(key) for key in message_ids]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))
