"""The two apps as Flower's own SuperLink and SuperNodes run them, after `flwr run`.

There a site's app starts anew for each message, no key says which site a node is, and the text of any exception that
escapes a ClientApp is sent to the server.
"""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.run import Run

from fedaim.clients.site import Site
from fedaim.errors import FedaimError
from fedaim.federation.protocol import FAILED, HELLO, NOTICE, PLACE, REASONS, WHO
from fedaim.machine.terminal import log
from fedaim.server.link import Request
from fedaim.server.replies import BadReply, Received, read_numbers
from fedaim.settings.schema import Agreement
from fedaim.storage.run_folder import RunFolder
from fedaim.storage.traffic import Traffic
from fedaim.transport.client_app import build_client_app
from fedaim.transport.grid import PollingGrid
from fedaim.transport.grid_link import GridLink
from fedaim.transport.packing import pack, unpack
from fedaim.transport.server_app import build_server_app

Config = Mapping[str, Any]  # a run's or a node's
Train = Callable[[Agreement, RunFolder], None]  # runs every round
POLL_SECONDS = 1


def stock_client_app(open_site: Callable[[Config], AbstractContextManager[Site]]) -> ClientApp:
    def answer(message: Message, context: Context) -> Message:
        try:
            with open_site(context.node_config) as site:
                message.content = unpack(message.content)
                reply = build_client_app(site, _tell_the_site)(message, context)
            if reply.has_content():
                reply.content = pack(reply.content)
        except Exception as error:
            _tell_the_site(error)
            return Message(Error(FAILED, REASONS[FAILED]), reply_to=message)
        return reply

    app = ClientApp()
    app.train()(answer)
    app.evaluate()(answer)
    for kind in (WHO, HELLO, NOTICE):
        app.query(kind.removeprefix("query."))(answer)
    return app


def stock_server_app(serve: Callable[[Config, Train], None]) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(flower: Grid, context: Context) -> None:
        grid = _PackingGrid(flower)

        def train(agreement: Agreement, folder: RunFolder) -> None:
            nodes = _find_sites(grid, agreement, folder)
            build_server_app(agreement, nodes, folder.server, deployed=True, checks_overlaps=False)(grid, context)

        try:
            serve(context.run_config, train)
        finally:
            logging.getLogger("flwr").disabled = False  # it tells how the run ended

    return app


def _tell_the_site(error: Exception) -> None:
    log.error("%s", error, exc_info=None if isinstance(error, FedaimError) else error)


def _find_sites(grid: Grid, agreement: Agreement, folder: RunFolder) -> dict[str, int]:
    """Asks each node which site it is. A site that has not come within `faults.wait` sits the run out."""
    names, deadline = [member.name for member in agreement.clients], time.monotonic() + agreement.faults.wait
    found: dict[str, int] = {}
    asked: set[int] = set()

    def read(node: str, reply: Received) -> str:
        if (place := read_numbers(reply, [PLACE]).get(PLACE)) not in range(len(names)):
            raise BadReply("is none of the agreed sites")
        return names[int(place or 0)]

    log.info("Waiting for the nodes of %d sites", len(names))
    while True:
        new = {f"Node {node}": node for node in grid.get_node_ids() if node not in asked}
        asked.update(new.values())
        for title, name in GridLink(grid, new, agreement).ask(WHO, dict.fromkeys(new, Request()), read).items():
            if found.setdefault(name, new[title]) != new[title]:
                raise FedaimError(f"Nodes {found[name]} and {new[title]} both say that they are {name}. Stop one.")
            log.info("%s is %s.", title, name)
        if len(found) == len(names) or time.monotonic() >= deadline:
            break
        time.sleep(POLL_SECONDS)
    nodes = {name: found.get(name, -place) for place, name in enumerate(names, 1)}  # no node has a negative id
    if len(found) < GridLink(grid, nodes, agreement).quorum:
        absent = ", ".join(name for name in names if name not in found)
        raise FedaimError(f"No node answered for {absent}. Check their logs and --node-config, and submit again.")
    traffic = Traffic.read(folder.traffic) or Traffic()
    for name in found:
        traffic.add(name, 0)
    traffic.write(folder.traffic)
    return nodes


class _PackingGrid(PollingGrid):
    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def set_run(self, run: Run) -> None:
        self._grid.set_run(run)

    @property
    def run(self) -> Run:
        return self._grid.run

    def get_nodes(self) -> Iterable[NodeInfo]:
        return self._grid.get_nodes()

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        for message in (messages := list(messages)):
            message.content = pack(message.content)
        return self._grid.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [_unpacked(reply) for reply in self._grid.pull_messages(message_ids)]


def _unpacked(reply: Message) -> Message:
    with suppress(Exception):  # a malformed one stays packed, and is then refused for its tensors' names
        reply.content = unpack(reply.content)
    return reply
