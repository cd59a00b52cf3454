import pytest

from fedaim.transport.local_grid import LocalGrid


@pytest.fixture
def on_reply(monkeypatch):
    """Pass every reply through `change(site, reply)` on its way from a site to the server."""

    def install(change):
        pull = LocalGrid.pull_messages

        def pull_messages(grid, ids):
            names = {node: name for name, node in grid.nodes.items()}
            return [change(names[reply.metadata.src_node_id], reply) or reply for reply in pull(grid, ids)]

        monkeypatch.setattr(LocalGrid, "pull_messages", pull_messages)

    return install


@pytest.fixture
def replies(on_reply):
    """Every (site, message) that the server received."""
    seen = []
    on_reply(lambda site, reply: seen.append((site, reply)))
    return seen
