"""A site's node: Flower's SuperNode connection around the installed ClientApp.

The stock `flower-supernode` downloads the server's app bundle and runs it. This one has no code that could:
it never asks for a bundle, starts no process and listens on no port.
"""

import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx
from flwr.app import Context, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.clientapp import ClientApp
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, PullObjectRequest, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from fedaim.federation.protocol import MAX_UPDATE_BYTES
from fedaim.transport.fleet import FAREWELL_SECONDS, Credentials, Fleet
from fedaim.transport.grid import name_message
from fedaim.transport.packing import pack, unpack

# The server takes a node to be gone after twice the interval that the node states.
HEARTBEAT_SECONDS = HEARTBEAT_MIN_INTERVAL / 3
# Stated during a transfer: on a slow line, a heartbeat queues behind it.
BUSY_INTERVAL = 30


class Answerer:
    """Runs a ClientApp on a node's requests, and keeps its state between them."""

    def __init__(self, app: ClientApp) -> None:
        self._app, self._context = app, Context(0, 0, {}, RecordDict(), {})

    def reply_to(self, request: Message) -> Message:
        return self._app(request, self._context)


def kind_of(request: Message) -> str:
    return request.metadata.message_type


class SuperNode:
    """Its methods raise httpx.HTTPError when the server is out of reach; `connect` then starts afresh."""

    def __init__(self, kit: Credentials, on_heartbeat: Callable[[], None] = lambda: None) -> None:
        self._public_key, self._on_heartbeat = public_key_to_bytes(kit.private_key().public_key()), on_heartbeat
        # Heartbeats keep a connection of their own: opening one takes three trips through the line's queue.
        self.fleet, self._heartbeats = Fleet(kit), Fleet(kit)
        self.node: Node | None = None
        self._closed, self._session = threading.Event(), threading.Lock()
        self._is_active, self._interval = False, HEARTBEAT_MIN_INTERVAL
        threading.Thread(target=self._keep_beating, daemon=True).start()

    def connect(self) -> None:
        """A new session tells the server to send its request again."""
        with self._session:
            self._deactivate()
            request = fleet.ActivateNodeRequest(public_key=self._public_key, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
            self.node, self._is_active = Node(node_id=self.fleet.ActivateNode(request).node_id), True

    def leave_quietly(self) -> None:
        """Stop without signing off: the SuperLink drops the unread reply of a node that has gone."""
        self._closed.set()

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            # A heartbeat that arrived after the farewell would count as a return. One that hangs is not waited for.
            if self._session.acquire(timeout=FAREWELL_SECONDS):
                self._session.release()
            self._deactivate()

    def _deactivate(self) -> None:
        self._is_active = False
        if self.node is not None:
            with suppress(httpx.HTTPError):
                self.fleet.DeactivateNode(fleet.DeactivateNodeRequest(node_id=self.node.node_id))

    def _keep_beating(self) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS):
            self._beat()

    def _beat(self) -> None:
        with self._session, suppress(httpx.HTTPError, OSError, ValueError):
            if self._is_active and not self._closed.is_set():
                beat = SendNodeHeartbeatRequest(node=self.node, heartbeat_interval=self._interval)
                self._heartbeats.SendNodeHeartbeat(beat)
                self._on_heartbeat()

    @contextmanager
    def _transferring(self) -> Iterator[None]:
        self._interval = BUSY_INTERVAL
        try:
            self._beat()
            yield
        finally:
            self._interval = HEARTBEAT_MIN_INTERVAL
        self._beat()

    def receive(self) -> Message | None:
        response = self.fleet.PullMessages(fleet.PullMessagesRequest(node=self.node))
        if not response.messages_list:
            return None
        with self._transferring():
            return self._download(response)

    def _download(self, response: fleet.PullMessagesResponse) -> Message | None:
        envelope, tree = message_from_proto(response.messages_list[0]).metadata, response.message_object_trees[0]
        place: dict[str, Any] = {"node": self.node, "run_id": envelope.run_id}
        contents: dict[str, bytes] = {}
        size = 0
        for object_id in dict.fromkeys(node.object_id for node in objects.iterate_object_tree(tree)):
            while not (
                found := self.fleet.PullObject(PullObjectRequest(**place, object_id=object_id))
            ).object_available:
                if not found.object_found or self._closed.wait(0.2):
                    return None  # the server has withdrawn the request
            contents[object_id], size = found.object_content, size + len(found.object_content)
            if size > MAX_UPDATE_BYTES or hashlib.sha256(found.object_content).hexdigest() != object_id:
                raise httpx.DecodingError("the server sent a message that is too large or damaged")
        self.fleet.ConfirmMessageReceived(ConfirmMessageReceivedRequest(**place, message_object_id=tree.object_id))
        message = inflate_object_from_contents(tree.object_id, contents)
        if not isinstance(message, Message):
            raise httpx.DecodingError("the server sent something other than a message")
        name_message(message, tree.object_id)
        if message.has_content():
            message.content = unpack(message.content)
        return message

    def send(self, reply: Message) -> bool:
        """False if the server no longer wants it."""
        if reply.has_content():
            reply.content = pack(reply.content)
        name_message(reply, reply.object_id)
        with objects.no_object_id_recompute(), self._transferring():
            nested, tree = objects.get_all_nested_objects(reply), objects.get_object_tree(reply)
            envelope = message_to_proto(remove_content_from_message(reply))
            push = fleet.PushMessagesRequest(node=self.node, messages_list=[envelope], message_object_trees=[tree])
            response = self.fleet.PushMessages(push)
            place: dict[str, Any] = {"run_id": reply.metadata.run_id, "session_id": response.session_id}
            for object_id in (object_id for object_id in nested if object_id in response.objects_to_push):
                content = nested[object_id].deflate()
                self.fleet.PushObject(
                    PushObjectRequest(**place, node=self.node, object_id=object_id, object_content=content)
                )
        return bool(response.objects_to_push)
