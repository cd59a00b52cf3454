"""What our Grids have in common."""

import time
from collections.abc import Iterable

from flwr.app import Context, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity


def name_message(message: Message, message_id: str) -> str:
    message.metadata.__dict__["_message_id"] = message_id
    return message_id


class PollingGrid(Grid):
    """The part of a Grid that follows from pushing and pulling messages."""

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        waiting, replies = list(self.push_messages(messages)), list[Message]()
        while True:
            replies += self.pull_messages(waiting)
            answered = {reply.metadata.reply_to_message_id for reply in replies}
            waiting = [key for key in waiting if key not in answered]
            if not waiting or time.monotonic() > deadline:
                return replies
            time.sleep(0.1)


class BaseGrid(PollingGrid):
    def serve(self, app: ServerApp) -> None:
        app(self, Context(self.run.run_id, SUPERLINK_NODE_ID, {}, RecordDict(), {}))

    def set_run(self, run: Run) -> None:
        self._run = run
        # Flower stamps each new message with these.
        TaskIdentity.task_id, TaskIdentity.run_id = run.primary_task_id or 1, run.run_id
        TaskIdentity.node_id = SUPERLINK_NODE_ID

    @property
    def run(self) -> Run:
        return self._run
