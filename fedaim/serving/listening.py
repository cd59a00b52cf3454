"""The socket, and the web server on it."""

import socket

import uvicorn
from starlette.types import ASGIApp

from fedaim.errors import FedaimError
from fedaim.serving.gate import is_loopback

SHORTEST_TOKEN = 16
NEW_TOKEN = "python -c 'import secrets; print(secrets.token_urlsafe())'"


def check_token(host: str, token: str | None) -> None:
    if token is None and not is_loopback(host):
        raise FedaimError(
            f"--host {host}: other machines could reach it, so it needs a token. "
            f"Set FEDAIM_TOKEN to one from: {NEW_TOKEN}"
        )
    if token is not None and not (len(token) >= SHORTEST_TOKEN and all("!" <= letter <= "~" for letter in token)):
        raise FedaimError(
            f"FEDAIM_TOKEN: needs {SHORTEST_TOKEN} or more ASCII characters, and no space. Make one with: {NEW_TOKEN}"
        )


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=1024)
    except OSError as error:
        raise FedaimError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def web_server(app: ASGIApp) -> uvicorn.Server:
    """It logs no request."""
    config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none", timeout_graceful_shutdown=30)
    return uvicorn.Server(config)
