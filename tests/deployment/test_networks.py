"""Proxies, slow lines, wrong clocks and service managers."""

import os
import signal
import time
from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.supercore.date import now

from fedaim import FedaimError
from fedaim.data.demo import write_demo
from fedaim.federation import protocol
from fedaim.launch.deploy import contact
from fedaim.launch.deploy.kits import open_kit, split_address
from fedaim.launch.deploy.server import listening
from fedaim.transport import route
from fedaim.transport.supernode import SuperNode
from tests.deployment.processes import SITES
from tests.deployment.test_faults import EVERYONE, assert_as_if_nothing_happened
from tests.proxy import name_proxy, running_proxy

PROXY = "through the proxy 127.0.0.1:3128"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "direct"),
        ({"HTTPS_PROXY": "http://127.0.0.1:3128/"}, f"{PROXY} (HTTPS_PROXY)"),
        ({"https_proxy": "me:s%40cret@127.0.0.1:3128"}, f"{PROXY} (HTTPS_PROXY)"),
        ({"ALL_PROXY": "127.0.0.1:3128", "NO_PROXY": "fd00::/8, .example.org"}, f"{PROXY} (ALL_PROXY)"),
        ({"HTTP_PROXY": "127.0.0.1:3128"}, "direct (HTTP_PROXY is not for TLS; HTTPS_PROXY is)"),
        *(
            ({"ALL_PROXY": "socks5://127.0.0.1:1080", "no_proxy": listed}, "direct (NO_PROXY lists the server)")
            for listed in ("*", "localhost, 127.0.0.1", "127.0.0.0/8", "127.0.0.1:9443")
        ),
    ],
)
def test_the_usual_variables_choose_the_route(monkeypatch, variables, expected):
    name_proxy(monkeypatch, **variables)
    assert route.route_to("127.0.0.1:9443").description == expected


@pytest.mark.parametrize("named", ["socks5://127.0.0.1:1080", "http://", "me:1/secret@127.0.0.1", "me:secret#@a:b"])
def test_a_proxy_that_cannot_be_used_is_refused_without_showing_its_password(monkeypatch, named):
    name_proxy(monkeypatch, HTTPS_PROXY=named)
    with pytest.raises(FedaimError, match="HTTPS_PROXY does not name an HTTP proxy") as refusal:
        route.route_to("127.0.0.1:9443")
    assert "secret" not in str(refusal.value)


@pytest.fixture
def served(deploy):
    deployment = deploy()
    kit = open_kit(deployment.kit("server"), for_server=True)
    with listening(kit, *split_address(kit.address)) as (grid, nodes):
        yield SimpleNamespace(
            deployment=deployment, grid=grid, node=nodes["site-a"], kit=open_kit(deployment.kit("site-a"), False)
        )


def test_the_check_names_the_route_and_what_the_proxy_wants(cli, served, monkeypatch):
    def check(proxy, login=""):
        name_proxy(monkeypatch, HTTPS_PROXY=f"http://{login}{proxy.address}")
        return cli(*served.deployment.arguments("site-a"), "--check")

    with running_proxy([served.kit.address], login="me:s@cret") as proxy:
        passed = check(proxy, "me:s%40cret@")
        assert passed.code == 0 and proxy.address in passed.out and "cret" not in passed.out + passed.err
        assert proxy.asked == [served.kit.address] and "wants a user name and password" in check(proxy).error
    with running_proxy() as proxy:
        assert "refuses to connect there" in check(proxy).error
        assert "refuses to connect there" in cli(*served.deployment.arguments("site-a")).error


def test_a_proxy_that_cannot_reach_the_server_is_waited_for(deploy, monkeypatch):
    kit = open_kit(deploy().kit("site-a"), for_server=False)
    with running_proxy([kit.address]) as proxy, pytest.raises(contact.Unreachable, match=r"503.*through the proxy"):
        name_proxy(monkeypatch, HTTPS_PROXY=proxy.address)
        contact.ask_about(kit)


def exchange(served, node, size=8):
    """The server asks, and the site answers with so many bytes. Returns what the server makes of it."""
    (key,) = served.grid.push_messages([Message(RecordDict(), served.node, protocol.HELLO)])
    update = ArrayRecord({"w": Array(np.random.default_rng(0).integers(256, size=size, dtype="u1"))})
    assert node.send(Message(RecordDict({protocol.ARRAYS: update}), reply_to=node.receive()))
    (reply,) = served.grid.pull_messages([key])
    return reply.content[protocol.ARRAYS]["w"].numpy()


@pytest.mark.parametrize(("ahead", "is_accepted"), [(3, True), (8, False), (-300, True), (-310, False)])
def test_the_check_passes_just_those_clocks_that_flower_accepts(served, monkeypatch, ahead, is_accepted):
    monkeypatch.setattr("flwr.supernode.node_auth_http_interceptor.now", lambda: now() + timedelta(seconds=ahead))
    monkeypatch.setattr(contact, "time", SimpleNamespace(time=lambda: time.time() + ahead))
    about = contact.ask_about(served.kit)
    with closing(SuperNode(served.kit)) as node:
        if is_accepted:
            contact.check_clock(served.kit, about)
            node.connect()
        else:
            with pytest.raises(FedaimError, match="ahead of" if ahead > 0 else "behind"):
                contact.check_clock(served.kit, about)
            with pytest.raises(httpx.HTTPStatusError, match="401"):
                node.connect()


def test_an_upload_may_take_longer_than_a_silent_line_is_waited_for(served, monkeypatch):
    monkeypatch.setattr(route, "SILENCE_SECONDS", 2)
    with running_proxy([served.kit.address], bits_per_second=1e6) as proxy:
        name_proxy(monkeypatch, HTTPS_PROXY=proxy.address)
        with closing(SuperNode(served.kit)) as node:
            node.connect()
            assert len(exchange(served, node, 400_000)) == 400_000  # over three seconds


@pytest.mark.faults
def test_sites_finish_a_run_through_a_proxy(deploy, processes, federation, monkeypatch):
    deployment = deploy(overrides=EVERYONE)
    with running_proxy([deployment.address], login="me:secret") as proxy:
        name_proxy(monkeypatch, HTTPS_PROXY=f"http://me:secret@{proxy.address}")
        deployment.start(*SITES, "server")
        processes.all_succeed()
    weights = (deployment.folder / "server/server/aimnet.safetensors").stat().st_size
    assert set(proxy.asked) == {deployment.address} and proxy.up.bytes > len(SITES) * weights
    assert_as_if_nothing_happened(deployment, federation)


@pytest.mark.faults
def test_a_run_finishes_over_one_megabit_and_300_ms(deploy, processes, tmp_path, monkeypatch):
    """Updates are over one piece of 5 MiB, and the line queues up to 16 seconds of them before any heartbeat."""
    file = write_demo(tmp_path / "data", {"site-a": "captioning"}, scene_count=30)
    deployment = deploy(file, overrides={"topology": "hfl", "rounds": 1, "model.width": 192, "model.ffn": 192})
    with running_proxy([deployment.address], bits_per_second=1e6, round_trip=0.3, window=122) as proxy:
        name_proxy(monkeypatch, HTTPS_PROXY=proxy.address)
        deployment.start("server", "site-a")
        processes.wait_for("site-a", "Round 1/")
        processes.all_succeed()
    assert proxy.up.bytes > 5 * 2**20 and processes.log("site-a").count("Connected") == 1, processes.all_logs()
    assert deployment.metrics("server")["site-a"]["test"] == deployment.metrics("site-a")["site-a"]["test"] != {}


@pytest.mark.faults
def test_a_run_finishes_after_sigterm_to_each_process(deploy, processes, federation):
    deployment = deploy(overrides=EVERYONE)
    deployment.start("server", *SITES)
    for number, name in enumerate(("site-a", "server", "site-b", "site-c"), 1):
        processes.wait_for("server", f"Round {number}/")
        os.kill(processes.running[name].pid, signal.SIGTERM)
        assert processes.exit_code(name) == 128 + signal.SIGTERM, processes.all_logs()
        deployment.start(name)
    processes.all_succeed()
    assert_as_if_nothing_happened(deployment, federation)
