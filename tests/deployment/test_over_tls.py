import json
import re
import shutil
import signal
import socket
import stat
from importlib.util import find_spec

import pytest

from fedaim.data.demo import write_demo
from tests.deployment.processes import SITES


def assert_the_server_counted_what_the_sites_logged(cli, deployment):
    counted = cli("audit", deployment.folder / "server", "--json").json["sites"]
    for site in SITES:
        logged = cli("audit", deployment.folder / site, "--json").json["sites"][site]
        assert counted[site]["counted_by_server"] == {"messages": logged["messages"], "bytes": logged["bytes"]}
        hashes = sum(item["bytes"] for item in logged["items"] if item["name"] == "Blinded hashes of images")
        assert (hashes > 0) == bool(find_spec("private_set_intersection"))


@pytest.mark.slow
def test_a_deployed_run_equals_the_run_in_one_process(cli, deploy, processes, finished_run):
    deployment = deploy(overrides={"clients.site-c.share_verdict": True})
    deployment.start("server", "site-b", "site-c")
    deployment.start("site-a", flags=["--compare"])
    processes.all_succeed()

    expected = json.loads((finished_run / "metrics.json").read_text())["clients"]
    for site in SITES:
        assert deployment.metrics(site) == {site: expected[site]}
        assert deployment.metrics("server")[site]["test"] == expected[site]["test"]
        model = f"clients/{site}/model.safetensors"
        assert (deployment.folder / site / model).read_bytes() == (finished_run / model).read_bytes()
    assert "<img" not in (deployment.folder / "server/report.html").read_text()
    assert "<img" in (deployment.folder / "site-b/report.html").read_text()
    assert "Joining " in (deployment.folder / "site-a/report.html").read_text()
    (verdict,) = re.findall("Joining .* site-c: .*", (deployment.folder / "site-c/report.html").read_text())
    assert verdict in (deployment.folder / "server/report.html").read_text()  # site-a's stayed at home
    assert_the_server_counted_what_the_sites_logged(cli, deployment)
    assert "site-c has joined" in processes.log("server") and "Round 3/3" in processes.log("server")


def test_masked_sums_and_the_private_overlap_check_over_the_network(cli, deploy, processes, tmp_path):
    pytest.importorskip("private_set_intersection")
    file = write_demo(tmp_path / "data", dict.fromkeys(SITES, "captioning"), scene_count=30)
    for source, target in (("0000", "0027"), ("0001", "0028"), ("0002", "0003")):
        shutil.copy(
            file.parent / f"site-a/images/scene_{source}.png", file.parent / f"site-b/images/scene_{target}.png"
        )
    shutil.copy(file.parent / "site-c/images/scene_0000.png", file.parent / "site-c/images/scene_0029.png")
    deployment = deploy(file, overrides={"topology": "hfl", "rounds": 1, "privacy.secure_aggregation": True})
    deployment.start("server", *SITES)
    processes.all_succeed()

    clash = "2 of site-b's 3 test images (67%) are among site-a's training images"
    assert clash in processes.log("server") and "1 of site-b's 24 train images" in processes.log("server")
    assert clash.replace("'", "&#39;") in (deployment.folder / "site-b/report.html").read_text()
    own = "1 of site-c&#39;s 3 test images (33%) are among site-c&#39;s training images"
    assert all(own in (deployment.folder / party / "report.html").read_text() for party in ("server", "site-c"))
    assert "scene_" not in processes.log("server")
    assert_the_server_counted_what_the_sites_logged(cli, deployment)
    sent = [json.loads(line) for line in (deployment.folder / "site-c/audit/site-c.jsonl").read_text().splitlines()]
    training = [entry for entry in sent if entry["type"] == "train"]
    assert len(training) == 4 and not any(entry["tensors"] for entry in training)


@pytest.mark.slow
def test_a_guarantee_for_each_group_over_the_network(cli, deploy, processes):
    deployment = deploy(overrides={"privacy.epsilon": 3})
    deployment.start("server", *SITES)
    processes.wait_for("site-b", "Round 1/3")
    processes.kill("site-b")
    deployment.start("site-b")
    processes.all_succeed()
    for site in SITES:
        found = cli("audit", deployment.folder / site, "--json").json["sites"][site]
        assert found["epsilon"] == pytest.approx(3) and found["own_message_epsilon"] > 4 and not found["problems"]


def test_interrupting_the_server_frees_its_port(cli, deploy, processes):
    deployment = deploy()
    deployment.start("server")
    processes.wait_for("server", "Waiting for site-a, site-b, site-c")
    waiting = cli("status", deployment.folder / "server", "--json").json
    assert waiting["state"] == "running" and waiting["sites"]["site-b"]["awaited"] == "is not connected"
    processes.running["server"].send_signal(signal.SIGINT)
    assert processes.exit_code("server") == 130 and "Traceback" not in processes.log("server")
    assert cli("status", deployment.folder / "server", "--json").json["state"] == "stopped"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(deployment.address.split(":")[1])))


def test_kits_hold_one_private_key_each_and_no_data_paths(cli, federation, tmp_path):
    command = ("provision", federation, "--address", "fl.example.org", "--out", tmp_path)
    assert cli(*command).code == 0
    keys = {
        path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and b"PRIVATE" in path.read_bytes()
    }
    assert sorted(path.parent.name for path in keys) == ["authority", "server", *SITES] and len(set(keys.values())) == 5
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys} == {0o600}
    assert not any("images" in path.read_text() for path in tmp_path.rglob("kit.json"))

    assert cli(*command).code == 0 and all(path.read_bytes() == key for path, key in keys.items())
    assert "other settings" in cli(*command, "--set", "rounds=5").error
    assert "fedaim server" in cli("client", tmp_path / "server", "--data", federation).error
