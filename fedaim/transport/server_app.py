"""The Flower ServerApp, the same in one process and deployed."""

from collections.abc import Mapping
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedaim.server.coordinator import Coordinator, OnRound
from fedaim.settings.schema import Agreement
from fedaim.storage.run_folder import RunFolder
from fedaim.transport.grid_link import GridLink
from fedaim.transport.strategies import combine_for
from fedaim.transport.watched_grid import WatchedGrid


def build_server_app(
    agreement: Agreement,
    nodes: Mapping[str, int],
    folder: Path,
    deployed: bool = False,
    on_round: OnRound | None = None,
    checks_overlaps: bool = True,
) -> ServerApp:
    """`deployed` sites may come and go, and no one process can compare their images.

    They compare them in private, unless `checks_overlaps` is off: that needs sites that keep running between messages.
    """
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        watched = WatchedGrid(grid, nodes, RunFolder(folder.parent), deployed)
        link = GridLink(watched, nodes, agreement)
        coordinator = Coordinator(agreement, link, folder, deployed, watched.activity, combine_for, on_round)
        coordinator.checks_overlaps &= checks_overlaps
        coordinator.run()

    return app
