"""Runs Flower's SuperLink in this process, over TLS, behind the gate."""

import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvicorn
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.supercore.constant import NodeStatus
from flwr.superlink.main import create_app

from fedaim.errors import FedaimError
from fedaim.transport.gate import Gate
from fedaim.transport.superlink_grid import SuperLinkGrid

# What to tell the holder of a key, given a way to find the sites that are online.
About = Callable[[str, Callable[[], Collection[str]]], Mapping[str, Any]]


@contextmanager
def superlink(
    host: str, port: int, certificate: Path, private_key: Path, keys: Mapping[str, str], about: About
) -> Iterator[tuple[SuperLinkGrid, dict[str, int]]]:
    """Yields the Grid and the node of each site in `keys`. Nothing is kept on disk; the round checkpoint is enough."""
    os.environ.pop("FLWR_DATABASE", None)
    app = create_app()
    app.state.enable_supernode_auth = True
    state = app.state.linkstate_factory.state()
    nodes = {name: state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key.encode(), 0) for name, key in keys.items()}

    def online() -> list[str]:
        active = {node.node_id for node in state.get_node_info(statuses=[NodeStatus.ONLINE])}
        return [name for name, node in nodes.items() if node in active]

    gate = Gate(app, lambda key: about(key, online))
    try:
        config = uvicorn.Config(
            gate,
            ssl_certfile=certificate,
            ssl_keyfile=private_key,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",
            server_header=False,
            timeout_graceful_shutdown=2,
            timeout_keep_alive=300,  # it runs from when a response is queued, and a slow line takes minutes over one
        )
        config.load()
    except OSError as error:
        raise FedaimError(
            f"{certificate.parent}: its certificate cannot be used ({error}). Copy the kit again."
        ) from None
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise FedaimError(
            f"Cannot listen on {host}:{port} ({os.strerror(error.errno or 0)}). Stop what uses it, or set --listen."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    while thread.is_alive() and not server.started:
        time.sleep(0.02)
    try:
        yield SuperLinkGrid(state, gate.uploaded), nodes
    finally:
        server.should_exit = True
        thread.join(5)
