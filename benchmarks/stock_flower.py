"""Starts Flower's own SuperLink and SuperNodes on loopback from fedaim kits, and runs an app bundle on them."""

import os
import socket
import sys
import time
from pathlib import Path

import httpx
from flwr.cli.build import build_fab_from_files
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.control.control_http_client import ControlHttpClient

from fedaim.launch.deploy.kits import AUTHORITY, CERTIFICATE, PRIVATE_KEY, Kit, split_address

PROJECT = """
[project]
name = "peer"
version = "1.0.0"
[tool.flwr.app]
publisher = "peer"
[tool.flwr.app.components]
serverapp = "peer:server"
clientapp = "peer:client"
"""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(address: str) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(split_address(address)) == 0


def environment(home: Path) -> dict[str, str]:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    quiet = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "PYTHONWARNINGS": "ignore"}
    return {**os.environ, **quiet, "PATH": path, "FLWR_HOME": str(home)}


def superlink_command(kit: Kit) -> list[str]:
    host, port = split_address(kit.address)
    return [
        *("flower-superlink", "--host", host, "--port", str(port), "--enable-supernode-auth"),
        *("--ssl-ca-certfile", str(kit.folder / AUTHORITY), "--ssl-certfile", str(kit.folder / CERTIFICATE)),
        *("--ssl-keyfile", str(kit.folder / PRIVATE_KEY), "--disable-runtime-dependency-installation"),
    ]


def supernode_command(kit: Kit) -> list[str]:
    return [
        *("flower-supernode", "--superlink", kit.address, "--root-certificates", str(kit.folder / AUTHORITY)),
        *("--auth-supernode-private-key", str(kit.folder / PRIVATE_KEY)),
        *("--host", "127.0.0.1", "--port", str(free_port())),
    ]


def start_app(kit: Kit, source: str) -> None:
    """Register the kit's sites and start a bundle whose module defines `server` and `client`."""
    control = ControlHttpClient(f"https://{kit.address}", verify=kit.trust())
    deadline = time.monotonic() + 120
    for key in kit.sites.values():
        while True:
            try:
                control.RegisterNode(RegisterNodeRequest(public_key=key.encode()))
                break
            except httpx.ConnectError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
    bundle, _ = build_fab_from_files({"pyproject.toml": PROJECT.encode(), "peer.py": source.encode()})
    control.StartRun(StartRunRequest(fab=Fab(content=bundle)))
