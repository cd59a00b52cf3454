import os
import shutil
from functools import partial

import pytest
from hypothesis import HealthCheck, settings

import fedaim.transport  # turns Flower's telemetry off before anything imports it
from fedaim.data.demo import DEPLOYED_SITES, write_demo
from tests.support import OPEN, STORED, TINY, run_cli

# The test models are too small for more threads to help, and scores repeat only at one thread count.
os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FEDAIM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cli(capsys):
    return partial(run_cli, capsys)


@pytest.fixture(scope="session")
def federation(tmp_path_factory):
    """Two captioning sites and a VQA site, with 30 scenes each. Do not change its files."""
    return write_demo(tmp_path_factory.mktemp("scenes"), DEPLOYED_SITES, scene_count=30)


@pytest.fixture(scope="session")
def finished_run(federation, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    fedaim.run(federation, out, overrides=TINY)
    return out


@pytest.fixture(scope="session")
def open_run(federation, tmp_path_factory):
    out = tmp_path_factory.mktemp("open-run")
    fedaim.run(federation, out, overrides=OPEN)
    return out


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A copy of what release a137ab0 stored, with its feature cache in use."""
    folder = shutil.copytree(STORED / "a137ab0", tmp_path / "released")
    monkeypatch.setenv("FEDAIM_CACHE", str(folder / "cache"))
    return folder


@pytest.fixture
def released_0_2(released):
    """A copy of what release 0.2 stored. Its data is the earlier release's."""
    (released.parent / "a137ab0").symlink_to(released)
    return shutil.copytree(STORED / "0.2", released.parent / "0.2")
