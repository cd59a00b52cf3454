"""The only way into the SuperLink from the network.

Flower serves its Control API, which has no authentication, on the nodes' port, and lets a node name any
sender in what it pushes. This passes only the Fleet calls that a site needs, and only in the site's own name.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.proto.message_pb2 import PushObjectRequest
from google.protobuf.message import DecodeError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fedaim.federation import protocol

ABOUT = "/v1/fedaim/about"
MAX_REQUEST_BYTES = 8_000_000  # Flower sends arrays in chunks of 5 MiB
_CALLS = ("activate-node", "deactivate-node", "send-node-heartbeat", "pull-messages", "push-messages")
_OBJECT_CALLS = ("pull-object", "push-object", "confirm-message-received")
_PATHS = {f"/v1/fleet/{call}" for call in (*_CALLS, *_OBJECT_CALLS)}


class Gate:
    def __init__(self, superlink: ASGIApp, about: Callable[[str], Mapping[str, Any]]) -> None:
        self._superlink, self._about = superlink, about
        self.uploaded: Counter[int] = Counter()  # bytes by node, since the server's last request to it

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if (request.method, scope["path"]) == ("GET", ABOUT):
            about = {**self._about(request.query_params.get("key", "")), "time": time.time()}
            return await JSONResponse(about)(scope, receive, send)
        if request.method != "POST" or scope["path"] not in _PATHS:
            return await Response(status_code=404)(scope, receive, send)
        body = bytearray()
        try:
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_REQUEST_BYTES:
                    return await Response(status_code=413)(scope, receive, send)
            uploader = _uploader(scope["path"], bytes(body))
        except (DecodeError, PermissionError, ClientDisconnect):
            return await Response(status_code=403)(scope, receive, send)
        if uploader is not None and self.uploaded[uploader] > protocol.MAX_UPDATE_BYTES:
            return await Response(status_code=413)(scope, receive, send)
        unread = [{"type": "http.request", "body": bytes(body), "more_body": False}]

        async def replay() -> Any:
            return unread.pop() if unread else await receive()

        async def count(event: Any) -> None:
            # Only now has Flower checked the node's signature.
            if uploader is not None and event["type"] == "http.response.start" and event["status"] == 200:
                self.uploaded[uploader] += len(body)
            await send(event)

        await self._superlink(scope, replay, count)


def _uploader(path: str, body: bytes) -> int | None:
    """The node that a push claims to be from. Flower verifies that claim, but not the messages' own."""
    if path.endswith("/push-object"):
        return PushObjectRequest.FromString(body).node.node_id
    if not path.endswith("/push-messages"):
        return None
    push = PushMessagesRequest.FromString(body)
    if not len(push.messages_list) == len(push.message_object_trees) == 1:
        raise PermissionError
    claimed = push.messages_list[0].metadata
    if claimed.src_node_id != push.node.node_id or not claimed.reply_to_message_id:
        raise PermissionError
    if claimed.message_id != push.message_object_trees[0].object_id:
        raise PermissionError
    return push.node.node_id
