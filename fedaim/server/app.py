"""The Flower ServerApp, the same in one process and deployed."""

from collections.abc import Mapping
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedaim.config import Agreement
from fedaim.server.coordinator import Coordinator
from fedaim.server.link import Link


def build_server_app(
    agreement: Agreement, nodes: Mapping[str, int], folder: Path, check_overlaps: bool = False
) -> ServerApp:
    """`check_overlaps` is for sites on their own machines, whose images no one process can compare."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        Coordinator(agreement, Link(grid, nodes, agreement), folder).run(check_overlaps)

    return app
