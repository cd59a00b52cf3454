"""Runs Flower's SuperLink in this process, over TLS, behind the gate."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.supercore.constant import NodeStatus
from flwr.superlink.main import create_app

from fedaim.errors import FedaimError
from fedaim.launch.deploy.about import About
from fedaim.launch.deploy.kits import CERTIFICATE, PRIVATE_KEY, Kit, warn_if_exposed
from fedaim.launch.flower.gate import Gate
from fedaim.launch.flower.link_grid import LinkGrid


@contextmanager
def superlink(kit: Kit, host: str, port: int) -> Iterator[tuple[LinkGrid, dict[str, int]]]:
    """Yields the Grid and each site's node. The SuperLink keeps nothing on disk; the round checkpoint is enough."""
    warn_if_exposed(kit.folder / PRIVATE_KEY)
    os.environ.pop("FLWR_DATABASE", None)
    app = create_app()
    app.state.enable_supernode_auth = True
    state = app.state.linkstate_factory.state()
    keys = {member.name: kit.sites[member.name] for member in kit.agreement.clients if member.name in kit.sites}
    nodes = {name: state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key.encode(), 0) for name, key in keys.items()}

    def online() -> list[str]:
        active = {node.node_id for node in state.get_node_info(statuses=[NodeStatus.ONLINE])}
        return [name for name, node in nodes.items() if node in active]

    gate = Gate(app, About(kit, online))
    try:
        config = uvicorn.Config(
            gate,
            ssl_certfile=kit.folder / CERTIFICATE,
            ssl_keyfile=kit.folder / PRIVATE_KEY,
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
        raise FedaimError(f"{kit.folder}: its certificate cannot be used ({error}). Copy the kit again.") from None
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
        yield LinkGrid(state, gate.uploaded), nodes
    finally:
        server.should_exit = True
        thread.join(5)
