"""Flower's Fleet client, on a site's route and with time limits that suit a slow line."""

import ssl
from typing import Protocol

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedaim.transport import route

# Each request is signed with the site's time. The SuperLink accepts a clock so far ahead of its own, or behind it.
MAX_SECONDS_AHEAD, MAX_SECONDS_BEHIND = SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE + SYSTEM_TIME_TOLERANCE
# Nothing slower can work: the SuperLink gives each piece of an upload, of 5 MiB, three minutes.
SLOWEST_BYTES_PER_SECOND = 30_000
FAREWELL_SECONDS = 3


class Credentials(Protocol):
    """What a site needs of its kit to connect."""

    @property
    def address(self) -> str: ...

    def private_key(self) -> EllipticCurvePrivateKey: ...

    def trust(self) -> ssl.SSLContext: ...


class Fleet(FleetHttpClient):
    def __init__(self, kit: Credentials) -> None:
        # Flower's own constructor takes no proxy, follows redirects, and fails on some values of NO_PROXY.
        key = kit.private_key()
        self._base_url, self._retry_invoker = f"https://{kit.address}", None
        self._interceptors = (NodeAuthHttpInterceptor(key, key.public_key()), _TimeLimit())
        self._client = route.route_to(kit.address).client(kit.trust())


class _TimeLimit:
    """TLS sends a whole body under one deadline, and buffers on the way still hold much of it afterwards."""

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        seconds = route.SILENCE_SECONDS + len(context.request.content) / SLOWEST_BYTES_PER_SECOND
        if context.rpc_method.endswith("/DeactivateNode"):
            seconds = FAREWELL_SECONDS
        limits = httpx.Timeout(seconds, connect=min(seconds, route.SILENCE_SECONDS))
        context.request.extensions["timeout"] = limits.as_dict()
        return call_next(context)
