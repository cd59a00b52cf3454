"""Kits and folders that earlier releases wrote."""

import json
import sys

import pytest

from benchmarks.stock_flower import free_port
from tests.support import assert_goes_on_from_released


@pytest.fixture
def run_with(processes):
    def run(released, kits, sites, data="data"):
        address = f"127.0.0.1:{free_port()}"
        for manifest in (released / kits).rglob("kit.json"):
            manifest.write_text(manifest.read_text().replace("127.0.0.1:39443", address))
        command, out = (sys.executable, "-m", "fedaim"), "deployed" if kits == "kits" else "new"
        processes.start("server", *command, "server", f"{kits}/server", "--out", f"{out}/server", cwd=released)
        for site in sites:
            places = f"{kits}/sites/{site}", "--data", f"{data}/{site}/site.toml", "--out", f"{out}/{site}"
            processes.start(site, *command, "client", *places, cwd=released)
        processes.all_succeed()
        return {s: json.loads((released / out / s / "metrics.json").read_text())["clients"][s] for s in sites}

    return run


@pytest.mark.slow
def test_a_half_finished_deployment_goes_on(run_with, released):
    assert_goes_on_from_released(run_with(released, "kits", "ad"), "deployed")


@pytest.mark.slow
def test_a_deployment_of_0_2_keeps_the_terms_that_its_sites_accepted(run_with, released_0_2):
    assert_goes_on_from_released(run_with(released_0_2, "kits", "ad", "../a137ab0/data"), "deployed", "0.2")


@pytest.mark.slow
def test_kits_for_secure_aggregation_finish_a_run(run_with, released):
    assert [len(client["rounds"]) for client in run_with(released, "secure-kits", "abc").values()] == [1] * 3
    sent = [json.loads(line) for line in (released / "new/a/audit/a.jsonl").read_text().splitlines()]
    assert not any(entry["tensors"] for entry in sent if entry["type"] == "train")
