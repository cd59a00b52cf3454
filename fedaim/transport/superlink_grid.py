"""A Flower Grid on the state of a SuperLink in this process, so that only the Fleet API needs a port."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from flwr.app import Error, Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import NOOP_FLWR_AID, ErrorCode
from flwr.proto.node_pb2 import NodeInfo
from flwr.server.superlink.linkstate import LinkState
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from fedaim.federation import protocol
from fedaim.transport.grid import BaseGrid, name_message
from fedaim.transport.packing import pack, unpack


@dataclass
class _Request:
    message: Message  # without its content
    session: str
    reply: Message | None = None  # announced; its content may still be on the way


class SuperLinkGrid(BaseGrid):
    """A node has one request at a time: a new one replaces the old, so a slow site skips what it missed."""

    def __init__(self, state: LinkState, uploaded: Counter[int]) -> None:
        self._state, self._store, self._uploaded = state, state.object_store, uploaded
        self._requests: dict[str, _Request] = {}
        self._start_run()

    def _start_run(self) -> None:
        """The run has no app bundle: every party runs the fedaim that it installed."""
        state = self._state
        run_id = state.create_run(None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP)
        self.set_run(state.get_run_info(run_ids=[run_id])[0])
        self._task = self.run.primary_task_id or 0
        state.claim_task(self._task)
        state.activate_task(self._task)

    def get_nodes(self) -> Iterable[NodeInfo]:
        # The SuperLink ends a run that has been silent for a minute, as when this machine slept.
        if not self._state.acknowledge_task_heartbeat(self._task):
            self._start_run()
        online = list(self._state.get_nodes(self.run.run_id))
        return self._state.get_node_info(node_ids=online) if online else []

    def get_node_ids(self) -> Iterable[int]:
        return [node.node_id for node in self.get_nodes()]

    def _sessions(self) -> dict[int, str]:
        return {node.node_id: f"{self.run.run_id} {node.last_activated_at}" for node in self.get_nodes()}

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        sessions, ids = self._sessions(), []
        for message in messages:
            node = message.metadata.dst_node_id
            for key in [key for key, old in self._requests.items() if old.message.metadata.dst_node_id == node]:
                self._forget(key)
            self._uploaded[node] = 0
            message.content = pack(message.content)
            ids.append(name_message(message, message.object_id))
            with objects.no_object_id_recompute():
                nested = objects.get_all_nested_objects(message)
                for object_id in self._store.preregister(self.run.run_id, objects.get_object_tree(message)):
                    self._store.put(object_id, nested[object_id].deflate())
            self._requests[ids[-1]] = _Request(remove_content_from_message(message), sessions.get(node, ""))
            self._state.store_message_ins(self._requests[ids[-1]].message)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        sessions, replies = self._sessions(), []
        for key in message_ids:
            request = self._requests[key]
            node = request.message.metadata.dst_node_id
            is_there = sessions.get(node) == request.session
            if request.reply is None and request.message.metadata.run_id == self.run.run_id:
                request.reply = next(iter(self._state.get_message_res({key}, self.run.run_id)), None)
            reply = self._whole_reply(request)
            if self._uploaded[node] > protocol.MAX_UPDATE_BYTES:
                reply = _failure(request, protocol.TOO_LARGE)
            if reply or not is_there:
                replies.append(reply or _failure(request, ErrorCode.NODE_UNAVAILABLE))
                self._forget(key)
        return replies

    def _whole_reply(self, request: _Request) -> Message | None:
        if request.reply is None:
            return None
        if request.reply.has_error():
            return _failure(request, request.reply.error.code)
        root = request.reply.metadata.message_id
        try:
            tree = objects.iterate_object_tree(self._store.get_object_tree(root))
            contents = {node.object_id: self._store.get(node.object_id) or b"" for node in tree}
            if not all(contents.values()):
                return None
            if _inflated_size(contents) > protocol.MAX_UPDATE_BYTES:
                return _failure(request, protocol.TOO_LARGE)
            inner = inflate_object_from_contents(root, contents)
            # Who sent it, and in answer to what, is taken from our own request and not from the site.
            reply = Message(unpack(inner.content), reply_to=request.message)  # type: ignore[attr-defined]
        except Exception:  # Flower raises many kinds on malformed objects
            return _failure(request, protocol.UNREADABLE)
        return reply

    def _forget(self, key: str) -> None:
        request = self._requests.pop(key)
        self._state.delete_messages({key})
        self._store.delete(key)
        if request.reply:
            self._store.delete(request.reply.metadata.message_id)


def _failure(request: _Request, code: int) -> Message:
    return Message(Error(code), reply_to=request.message)


def _inflated_size(contents: dict[str, bytes]) -> int:
    """An array may list one chunk many times, and so be far larger than what was uploaded."""
    size = 0
    for content in contents.values():
        kind, children, length = objects.get_object_head_values_from_object_content(content)
        if kind == "Array":
            size += sum(len(contents[children[i]]) for i in json.loads(content[-length:])["arraychunk_ids"])
    return size
