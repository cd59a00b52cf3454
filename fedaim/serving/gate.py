"""What every request must pass before its body is read: the host's name, the token, the size and the queue."""

import asyncio
import secrets
from dataclasses import dataclass
from ipaddress import ip_address

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

OPEN_PATHS = ("/", "/page.js", "/openapi.json")  # they say nothing of the model
MEGABYTE = 10**6


@dataclass(frozen=True)
class Limits:
    megabytes: int = 32  # of one request
    queue: int = 32  # requests that are being read, waiting or running
    seconds: float = 120  # to send a request


def error_reply(status: int, message: str, headers: dict[str, str] | None = None) -> JSONResponse:
    """In the shape that OpenAI's clients read."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    printable = message.encode(errors="backslashreplace").decode()
    return JSONResponse({"error": {"message": printable, "type": kind, "param": None, "code": None}}, status, headers)


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


class Gate:
    def __init__(self, app: ASGIApp, limits: Limits, token: str | None) -> None:
        self.app, self.limits, self.token = app, limits, token
        self._inside = 0
        self._too_large = f"The request is over {limits.megabytes} MB. Send less, or serve with a larger --max-mb."

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope)
        if refusal := self._stranger(request) or self._excess(request):
            return await refusal(scope, receive, send)
        self._inside += request.method == "POST"
        try:
            await self.app(scope, self._limited(receive), send)
        finally:
            self._inside -= request.method == "POST"

    def _stranger(self, request: Request) -> JSONResponse | None:
        if self.token is None:
            # A web page could otherwise reach this server, under a name of its own that it points at loopback.
            host = request.headers.get("host", "")
            if not (is_loopback(host) or is_loopback(host.rpartition(":")[0])):
                return error_reply(403, "Without a token, this server answers only as localhost. Set FEDAIM_TOKEN.")
            return None
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_known = scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), self.token.encode())
        if is_known or request.scope["path"] in OPEN_PATHS:
            return None
        message = "The token is missing or wrong. Send it as 'Authorization: Bearer TOKEN', or as the API key."
        return error_reply(401, message, {"WWW-Authenticate": "Bearer"})

    def _excess(self, request: Request) -> JSONResponse | None:
        if int(request.headers.get("content-length", 0)) > self.limits.megabytes * MEGABYTE:
            return error_reply(413, self._too_large)
        if request.method == "POST" and self._inside >= self.limits.queue:
            message = f"The server has {self.limits.queue} requests in hand, which is its --queue. Try again shortly."
            return error_reply(503, message, {"Retry-After": "1"})
        return None

    def _limited(self, receive: Receive) -> Receive:
        """A body need not state its length, and a caller that stalls must not keep its place in the queue."""
        size, deadline = 0, asyncio.get_running_loop().time() + self.limits.seconds

        async def limited() -> Message:
            nonlocal size
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"The request took over {self.limits.seconds:g} seconds to arrive.") from None
            size += len(message.get("body", b""))
            if size > self.limits.megabytes * MEGABYTE:
                raise HTTPException(413, self._too_large)
            return message

        return limited
