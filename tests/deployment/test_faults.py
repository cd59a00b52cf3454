"""Real processes that are killed, join late or lose their network."""

import os
import shutil
import subprocess

import pytest

import fedaim
from tests.deployment.processes import SITES
from tests.support import TINY

pytestmark = pytest.mark.faults
ROUNDS = 6
EVERYONE = {"rounds": ROUNDS, "faults.quorum": 1, "strategy.name": "fedavgm"}


def rounds_of(deployment, party, site):
    return [record["round"] for record in deployment.metrics(party)[site]["rounds"]]


def assert_as_if_nothing_happened(deployment, federation):
    expected = fedaim.run(federation, deployment.folder / "local", overrides={**TINY, **EVERYONE})
    for site in SITES:
        assert rounds_of(deployment, "server", site) == list(range(1, ROUNDS + 1))
        assert deployment.metrics("server")[site]["test"] == expected[site]
        model = f"clients/{site}/model.safetensors"
        assert (deployment.folder / site / model).read_bytes() == (deployment.folder / "local" / model).read_bytes()


def test_a_killed_server_and_a_killed_site_lose_no_round(deploy, processes, federation):
    deployment = deploy(overrides=EVERYONE)
    deployment.start("server", *SITES)
    processes.wait_for("site-a", "Round 2/")
    processes.kill("server")
    deployment.start("server")
    processes.wait_for("site-b", "Round 4/")
    processes.kill("site-b")
    deployment.start("site-b")
    processes.all_succeed()
    assert_as_if_nothing_happened(deployment, federation)


def test_a_quorum_goes_on_without_a_late_site_and_a_dead_one(deploy, processes):
    deployment = deploy(overrides={"rounds": 60, "faults.wait": 1})
    deployment.start("site-a", "site-b", "server")
    processes.wait_for("server", "Round 1/")
    deployment.start("site-c")
    processes.wait_for("server", "site-c: loss")
    processes.kill("site-b")
    del processes.running["site-b"]
    processes.all_succeed()
    assert rounds_of(deployment, "server", "site-a") == list(range(1, 61))
    assert rounds_of(deployment, "server", "site-c")[0] > 1 and rounds_of(deployment, "server", "site-b")[-1] < 60
    assert "site-b was away at the end" in processes.log("server")

    deployment.start("site-b")
    processes.wait_for("site-b", "Waiting for")
    manifest = deployment.kit("server") / "kit.json"
    manifest.write_text(manifest.read_text().replace('"wait": 1.0', '"wait": 100'))
    deployment.start("server")
    processes.all_succeed()
    assert deployment.metrics("server")["site-b"]["test"] == deployment.metrics("site-b")["site-b"]["test"] != {}


@pytest.fixture
def network():
    """Two namespaces of our own, joined by one cable."""
    if not shutil.which("ip") or os.geteuid() != 0:
        pytest.skip("network namespaces need root and iproute2")
    near, far = (f"fedaim-{side}-{os.getpid()}" for side in ("near", "far"))

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    try:
        for name in (near, far):
            ip(f"netns add {name}")
        ip(f"link add cable netns {near} type veth peer name cable netns {far}")
        for host, name in enumerate((near, far), 1):
            ip(f"-n {name} address add 192.0.2.{host}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield near, far, lambda state: ip(f"-n {near} link set cable {state}")
    finally:
        for name in (near, far):
            subprocess.run(["ip", "netns", "delete", name])


def test_a_network_partition(network, deploy, processes, federation):
    (near, far, set_cable), deployment = network, deploy(overrides=EVERYONE, address="192.0.2.1:9443")
    deployment.start("server", "site-a", "site-b", prefix=["ip", "netns", "exec", near])
    deployment.start("site-c", prefix=["ip", "netns", "exec", far])
    processes.wait_for("server", "Round 2/")
    set_cable("down")
    processes.wait_for("server", "it needs 3 sites and has 2, without site-c")
    set_cable("up")
    processes.all_succeed()
    assert processes.log("site-c").count("Connected") > 1
    assert_as_if_nothing_happened(deployment, federation)
