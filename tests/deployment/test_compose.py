"""docker-compose.yml without a Docker engine: each service's own command runs as a process."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from benchmarks.stock_flower import free_port
from tests.deployment.processes import SITES, wait_until

TEXT = (Path(__file__).parents[2] / "docker-compose.yml").read_text()


def services(**variables):
    filled = re.sub(r"\$\{(\w+):-([^}]*)\}", lambda match: variables.get(match[1], match[2]), TEXT)
    return yaml.safe_load(filled)["services"]


def test_each_party_is_unprivileged_and_mounts_only_its_own():
    for name in ("server", *SITES):
        service = services()[name]
        assert service["user"] == "1000:1000" and service["healthcheck"] and "ports" not in service
        assert all(name in volume.split(":")[0] for volume in service["volumes"])


@pytest.mark.faults
def test_the_services_commands_finish_the_demo(processes, tmp_path):
    defined = services(FEDAIM_HOST="127.0.0.1", FEDAIM_PORT=str(free_port()))
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def inside(name, command):
        """Absolute paths lead into a folder of the service's own, where links stand in for its volumes."""
        words = shlex.split(command) if isinstance(command, str) else command
        return [re.sub(r"(?<!\S)/", f"{tmp_path}/{name}/", word) for word in words]

    def is_healthy(name):
        kind, *check = inside(name, defined[name]["healthcheck"]["test"])
        return subprocess.run(check, shell=kind == "CMD-SHELL", env=environment, capture_output=True).returncode == 0

    for name, service in defined.items():
        for source, target, *_ in (volume.split(":") for volume in service["volumes"]):
            (tmp_path / "host" / source).mkdir(parents=True, exist_ok=True)
            (link := tmp_path / name / target.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(tmp_path / "host" / source)
        assert name == "provision" or not is_healthy(name)
        for other, need in service.get("depends_on", {}).items():
            if need["condition"] == "service_healthy":
                wait_until(lambda other=other: is_healthy(other), processes.all_logs)
            else:
                assert processes.exit_code(other) == 0, processes.all_logs()
        processes.start(name, *inside(name, service["command"]), env=environment)
    wait_until(lambda: all(map(is_healthy, SITES)), processes.all_logs)
    processes.all_succeed()

    reports = tmp_path / "host/examples/reports"
    assert all((reports / name / "report.html").exists() for name in ("server", *SITES))
    scores = json.loads((reports / "server/metrics.json").read_text())["clients"]
    assert scores["site-b"]["test"]["CIDEr"] > 100 and scores["site-c"]["test"]["accuracy"] > 60
