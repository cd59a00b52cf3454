"""Real processes that are killed, join late or lose their network."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

import fedaim
from tests.deployment.processes import SITES
from tests.support import TINY

pytestmark = pytest.mark.faults
ROUNDS = 6
EVERYONE = {"rounds": ROUNDS, "faults.quorum": 1, "strategy.name": "fedavgm"}
UNMASKED = {"privacy.secure_aggregation": False}  # a masked round would wait for a third site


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
    deployment = deploy(overrides={**UNMASKED, "rounds": 60, "faults.wait": 1})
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


def die_while_finishing(deployment, processes, site):
    code = (
        "import os, signal, fedaim.launch; from fedaim.cli.main import main; from fedaim.clients import site\n"
        "site.finish = lambda *_: os.kill(os.getpid(), signal.SIGKILL)\n"
        "main()"
    )
    processes.start(site, sys.executable, "-c", code, *deployment.arguments(site))


def test_a_site_killed_while_it_finishes_is_waited_for_and_needs_no_server(deploy, processes, federation):
    deployment = deploy(overrides=EVERYONE)
    deployment.start("server", "site-c")
    for site in ("site-a", "site-b"):
        die_while_finishing(deployment, processes, site)
    assert processes.exit_code("site-a") == processes.exit_code("site-b") == -signal.SIGKILL
    deployment.start("site-a")
    assert processes.exit_code("site-a") == 0 and processes.running["server"].poll() is None, processes.all_logs()

    processes.kill("server")
    deployment.start("site-b")
    assert processes.exit_code("site-b") == 0, processes.all_logs()
    model = (deployment.folder / "site-b/clients/site-b/model.safetensors").read_bytes()
    deployment.start("server")
    processes.wait_for("server", "Listening", times=2)
    deployment.start("site-b")
    processes.all_succeed()
    assert (deployment.folder / "site-b/clients/site-b/model.safetensors").read_bytes() == model
    assert_as_if_nothing_happened(deployment, federation)


def test_a_site_or_a_server_that_lost_its_folder_stops_until_it_is_restored(deploy, processes, federation):
    deployment = deploy(overrides=EVERYONE)
    deployment.start("server", *SITES)
    for name, after, cause in (("site-a", 2, "is gone"), ("server", 4, "it has lost rounds")):
        processes.wait_for("server", f"Round {after}/")
        processes.kill(name)
        kept = (deployment.folder / name).rename(deployment.folder / f"{name}-kept")
        deployment.start(name)
        assert processes.exit_code(name) == 1 and cause in processes.log(name), processes.all_logs()
        if name == "server":
            assert [processes.exit_code(site) for site in SITES] == [1] * 3
            deployment.start(*SITES)
        shutil.rmtree(deployment.folder / name)
        kept.rename(deployment.folder / name)
        deployment.start(name)
    processes.all_succeed()
    assert_as_if_nothing_happened(deployment, federation)


def test_a_kit_that_is_in_use_stops_the_second_user(cli, deploy, processes, monkeypatch):
    deployment = deploy(overrides=EVERYONE)
    deployment.start("server", "site-c")
    processes.wait_for("site-c", "Connected")
    monkeypatch.setattr("fedaim.launch.deploy.site.STALE_SECONDS", 3)
    second = cli(*deployment.arguments("site-c")[:-1], deployment.folder / "second")
    assert "another process is connected with this kit" in second.error
    assert processes.running["site-c"].poll() is None and processes.log("site-c").count("Connected") == 1


def test_a_run_goes_on_without_a_site_that_is_revoked_amid_it(cli, deploy, processes):
    deployment = deploy(overrides={**EVERYONE, **UNMASKED, "rounds": 20})
    deployment.start("server", *SITES)
    processes.wait_for("server", "Round 2/")
    processes.kill("server")
    assert cli("revoke", deployment.folder / "kits", "site-b").code == 0
    deployment.start("server")
    assert processes.exit_code("site-b") == 1 and "has been revoked" in processes.log("site-b")
    del processes.running["site-b"]
    processes.all_succeed()
    assert rounds_of(deployment, "server", "site-a")[-1] == 20 > rounds_of(deployment, "server", "site-b")[-1]
    assert "site-b was revoked" in processes.log("server")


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
    assert processes.log("server").count("site-c has joined") > 1
    assert_as_if_nothing_happened(deployment, federation)
