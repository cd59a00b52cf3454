"""A real SuperLink over TLS, and nodes that do what a site must not."""

import shutil
import sys
from contextlib import closing

import httpx
import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.proto.fleet_pb2 import PullMessagesRequest
from flwr.superlink.main import create_app

from fedaim.federation import protocol
from fedaim.launch.deploy.certificates import new_authority, site_keys
from fedaim.launch.deploy.kits import open_kit, split_address
from fedaim.launch.deploy.server import listening
from fedaim.server.link import Request
from fedaim.server.replies import check_error
from fedaim.transport.grid_link import GridLink
from fedaim.transport.supernode import SuperNode
from tests.deployment.processes import SITES
from tests.support import plant_marker


@pytest.fixture
def deployment(deploy):
    return deploy(overrides={"faults.timeout": 1})


@pytest.fixture
def link(deployment):
    kit = open_kit(deployment.kit("server"), for_server=True)
    with listening(kit, *split_address(kit.address)) as (grid, nodes):
        yield GridLink(grid, nodes, kit.agreement)


@pytest.fixture
def nodes(deployment, link):
    first, second = (SuperNode(open_kit(deployment.kit(site), for_server=False)) for site in SITES[:2])
    with closing(first), closing(second):
        first.connect()
        second.connect()
        yield first, second


def ask(link, site):
    (key,) = link.grid.push_messages([Message(RecordDict(), link.nodes[site], protocol.HELLO)])
    return key


def test_of_all_flowers_routes_only_those_that_a_site_needs_answer(deployment, link):
    kit = open_kit(deployment.kit("site-a"), for_server=False)
    paths = [*create_app().openapi()["paths"], "/docs", "/v1/fleet/%2e%2e/control/list-runs", "//v1/control/list-runs"]
    assert {"/v1/control/start-run", "/v1/control/register-node", "/v1/fleet/get-fab"} < set(paths)
    with httpx.Client(verify=kit.trust(), headers={"content-type": "application/protobuf"}) as client:
        answers = {
            (path, client.request(method, f"https://{kit.address}{path}").status_code)
            for path in paths
            for method in ("GET", "POST")
        }
        too_much = client.post(f"https://{kit.address}/v1/fleet/push-object", content=bytes(8_000_001))
    reachable = {(path, status) for path, status in answers if status != 404}
    assert len(reachable) == 8 and all(
        path.startswith("/v1/fleet/") and status in (401, 403) for path, status in reachable
    )
    assert too_much.status_code == 413


def test_an_unregistered_key_is_refused(cli, deployment, link):
    (deployment.kit("site-a") / "private.key").write_bytes(site_keys()[0])
    node = SuperNode(open_kit(deployment.kit("site-a"), for_server=False))
    with closing(node), pytest.raises(httpx.HTTPStatusError):
        node.connect()
    assert link.sessions() == {}
    assert "does not know this key" in cli(*deployment.arguments("site-a")).error


def test_a_site_cannot_pose_as_another_or_as_the_server(link, nodes):
    (mallory, victim), key = nodes, ask(link, "site-b")
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        mallory.fleet.PullMessages(PullMessagesRequest(node=victim.node))
    request = victim.receive()
    for forged in (Message(RecordDict(), reply_to=request), Message(RecordDict(), link.nodes["site-b"], "train")):
        with pytest.raises(httpx.HTTPStatusError, match="403"):
            mallory.send(forged)
    assert victim.receive() is None and list(link.grid.pull_messages([key])) == []
    assert victim.send(Message(RecordDict(), reply_to=request)) and len(link.grid.pull_messages([key])) == 1


@pytest.mark.parametrize("repeats", [False, True])
def test_an_upload_over_the_limit_is_refused(link, nodes, monkeypatch, repeats):
    key = ask(link, "site-a")
    request = nodes[0].receive()
    monkeypatch.setattr(protocol, "MAX_UPDATE_BYTES", 15_000_000)
    # Chunks that repeat are uploaded once.
    data = (
        np.zeros(20_000_000, "u1") if repeats else np.random.default_rng(0).integers(256, size=20_000_000, dtype="u1")
    )
    try:
        nodes[0].send(Message(RecordDict({"arrays": ArrayRecord({"w": Array(data)})}), reply_to=request))
    except httpx.HTTPStatusError as error:
        assert error.response.status_code == 413 and not repeats
    assert [reply.error.code for reply in link.grid.pull_messages([key])] == [protocol.TOO_LARGE]


def test_a_slow_site_is_left_out_and_skips_what_it_missed(link, nodes, caplog):
    assert link.ask(protocol.TRAIN, {"site-a": Request(config={"round": 1})}, lambda _, reply: check_error(reply)) == {}
    assert "site-a did not answer" in caplog.text
    ask(link, "site-a")
    assert nodes[0].receive().metadata.message_type == protocol.HELLO and nodes[0].receive() is None


def test_preflight_passes_and_then_names_each_fix(cli, deployment, link):
    def check(site="site-a", data=None):
        arguments = deployment.arguments(site)
        return cli(*arguments[:2], data or arguments[2], *arguments[3:], "--check")

    passed = check()
    assert passed.code == 0 and "24 train, 3 val, 3 test images" in passed.out and link.sessions() == {}
    (deployment.folder / "wrong.toml").write_text('images = "nowhere"\n')
    assert "Set `images`" in check(data=deployment.folder / "wrong.toml").error
    (deployment.kit("site-a") / "private.key").chmod(0o644)
    assert "600" in check().error
    manifest = deployment.kit("site-b") / "kit.json"
    manifest.write_text(manifest.read_text().replace('"rounds": 3', '"rounds": 4'))
    assert (
        "settings differ" in check("site-b").error and "settings differ" in cli(*deployment.arguments("site-b")).error
    )
    (deployment.kit("site-c") / "ca.pem").write_bytes(new_authority()[0])
    assert "certificate does not match" in check("site-c").error


def test_preflight_without_a_server(cli, deployment):
    assert "no fedaim server answers" in cli(*deployment.arguments("site-a"), "--check").error


def test_a_marker_in_a_sites_data_never_reaches_the_server(deploy, processes, federation, tmp_path):
    marker, folder = "zqxjmarker", shutil.copytree(federation.parent, tmp_path / "data")
    plant_marker(folder, marker)
    deployment = deploy(folder / federation.name, overrides={"rounds": 1, "privacy.secure_aggregation": False})
    # The server as it is, but for a copy of all that comes out of TLS.
    tap = (
        "import ssl, sys; from fedaim.cli.main import main\n"
        "read, copy = ssl.SSLObject.read, open(sys.argv.pop(), 'wb', 0)\n"
        "def tapped(self, size=1024, buffer=None):\n"
        "    result = read(self, size, buffer)\n"
        "    copy.write(result if buffer is None else bytes(buffer[:result]))\n"
        "    return result\n"
        "ssl.SSLObject.read = tapped; main()"
    )
    processes.start("server", sys.executable, "-c", tap, *deployment.arguments("server"), tmp_path / "received")
    deployment.start(*SITES)
    processes.all_succeed()

    received = (tmp_path / "received").read_bytes()
    assert b"concept_map.weight" in received and marker.encode() not in received
    assert all(marker in processes.log(site) for site in SITES) and marker not in processes.log("server")
    stored = [path for path in (tmp_path / "server").rglob("*") if path.is_file()]
    assert len(stored) >= 5 and not any(marker.encode() in path.read_bytes() for path in stored)
