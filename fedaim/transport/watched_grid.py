"""A Grid that notes who is online, who is awaited and how many bytes arrive, as it passes messages on."""

import time
from collections.abc import Iterable, Mapping

from flwr.app import Message
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from fedaim.federation import protocol
from fedaim.storage.activity import ActivityFile
from fedaim.storage.run_folder import RunFolder
from fedaim.storage.traffic import Traffic
from fedaim.transport.grid import PollingGrid

_TASKS = {
    protocol.HELLO: "is being greeted",
    protocol.NOTICE: "is being told why it was left out",
    protocol.TRAIN: "is training",
    protocol.FINISH: "is choosing and testing its final model",
}
_OVERLAPS = "is counting images in common"


class WatchedGrid(PollingGrid):
    def __init__(self, grid: Grid, nodes: Mapping[str, int], folder: RunFolder, deployed: bool) -> None:
        self._grid, self._folder, self._deployed = grid, folder, deployed
        self._names = {node: name for name, node in nodes.items()}
        self._traffic = Traffic.read(folder.traffic) or Traffic()
        self._asked: dict[str, tuple[str, str]] = {}  # by message: its site and type
        self._busy: dict[str, str] = {}  # by site: what it was last asked to do, until it replies
        self._online: set[str] = set()
        self._failed: dict[str, str] = {}  # each site's latest reply, if that was an error
        self._finished: set[str] = set()
        self.activity = ActivityFile(folder.activity)

    def set_run(self, run: Run) -> None:
        self._grid.set_run(run)

    @property
    def run(self) -> Run:
        return self._grid.run

    def get_nodes(self) -> Iterable[NodeInfo]:
        nodes = list(self._grid.get_nodes())
        self._online = {self._names[node.node_id] for node in nodes if node.node_id in self._names}
        self._show()
        return nodes

    def get_node_ids(self) -> Iterable[int]:
        return [node.node_id for node in self.get_nodes()]

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        for message in messages:
            name = self._names[message.metadata.dst_node_id]
            task = _TASKS.get(message.metadata.message_type, _OVERLAPS)
            self._busy[name] = f"{task}, since {time.strftime('%H:%M:%S')}"
            self._show()
            (key,) = self._grid.push_messages([message])
            self._asked[key] = name, message.metadata.message_type
            if not self._deployed:  # in one process, a site has done its work by now
                del self._busy[name]
            ids.append(key)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        replies = list(self._grid.pull_messages(message_ids))
        for reply in replies:
            name, kind = self._asked.pop(reply.metadata.reply_to_message_id)
            self._busy.pop(name, None)
            self._note(name, kind, reply)
        if replies:
            self._traffic.write(self._folder.traffic)
            self._show()
        return replies

    def _note(self, name: str, kind: str, reply: Message) -> None:
        if reply.has_error():
            if reply.error.code in protocol.REASONS:  # any other means that no reply came
                self._failed[name] = protocol.REASONS[reply.error.code]
                self._traffic.add(name, 0)
            return
        self._failed.pop(name, None)
        if kind == protocol.FINISH:
            self._finished.add(name)
        arrays = (array.data for record in reply.content.array_records.values() for array in record.values())
        masking = (protocol.as_bytes(v) for record in reply.content.config_records.values() for v in record.values())
        self._traffic.add(name, sum(map(len, arrays)) + sum(map(len, masking)))

    def _show(self) -> None:
        """While any site is at work, the server waits for no other."""
        awaited = {name: task for name, task in self._busy.items() if name in self._online}
        if not awaited:
            absent = (name for name in self._names.values() if name not in self._online | self._finished)
            awaited = dict.fromkeys(absent, "is not connected") | self._failed
        self.activity.update(connected=sorted(self._online), awaited=awaited)
