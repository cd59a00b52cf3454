"""The part of a Flower Grid that follows from pushing and pulling messages."""

import time
from collections.abc import Iterable

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid


class PollingGrid(Grid):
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
