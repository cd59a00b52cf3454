import errno
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fedaim
from fedaim import FedaimError
from fedaim.data.demo import write_demo
from fedaim.storage.run_folder import RunFolder
from tests.support import TINY, as_flags, scores_and_models, server_weights

# With state on both sides that a careless resume would lose.
STATEFUL = {**TINY, "rounds": 2, "strategy.name": "fedavgm", "strategy.precision": "int8", "clients.*.limit": 8}


@pytest.mark.slow
def test_stopped_after_any_write_a_run_ends_exactly_as_if_it_never_was(monkeypatch, tmp_path):
    """Files change only by rename, so the states between renames are all that a kill can leave behind."""
    monkeypatch.setenv("PATH", "")  # no Java: its start-up would take most of the time
    federation = write_demo(tmp_path / "data", {"a": "captioning", "b": "vqa"}, scene_count=10)
    whole, replace, stops = tmp_path / "whole", Path.replace, []

    def replace_and_snapshot(draft, target):
        if whole in target.parents and target.suffix != ".spare":
            stops.append(shutil.copytree(whole, tmp_path / str(len(stops))))
        return replace(draft, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_snapshot)
        fedaim.run(federation, whole, overrides=STATEFUL)
    assert len(stops) > 20
    for stop in stops:
        fedaim.run(federation, stop, overrides=STATEFUL)
        assert scores_and_models(stop) == scores_and_models(whole), stop
        assert all((array == server_weights(whole)[name]).all() for name, array in server_weights(stop).items())


@pytest.mark.faults
def test_killed_again_and_again(federation, tmp_path):
    overrides, rng = {**STATEFUL, "rounds": 60}, random.Random(0)
    command = [sys.executable, "-m", "fedaim", "run", federation, *as_flags(overrides), "--out"]
    subprocess.run([*command, tmp_path / "whole"], check=True)
    for _ in range(4):
        with subprocess.Popen([*command, tmp_path / "killed"], stderr=subprocess.PIPE, text=True) as process:
            assert any(line.startswith("Round") for line in process.stderr)
            time.sleep(rng.uniform(0, 0.8))
            process.kill()
    subprocess.run([*command, tmp_path / "killed"], check=True)
    assert scores_and_models(tmp_path / "killed") == scores_and_models(tmp_path / "whole")


def test_a_full_disk_leaves_the_last_checkpoint_whole(federation, finished_run, on_reply, monkeypatch, tmp_path):
    def no_space(descriptor):
        if os.fstat(descriptor).st_size > 10_000:  # small files still fit
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        checkpoint = tmp_path / "server/checkpoint.safetensors"
        on_reply(
            lambda site, _: patch.setattr(os, "fsync", no_space) if checkpoint.exists() and site == "site-c" else None
        )
        with pytest.raises(FedaimError, match=r"\.safetensors: cannot be written \(No space"):
            fedaim.run(federation, tmp_path, overrides=TINY)
    monkeypatch.undo()
    assert not list(tmp_path.rglob("*draft"))
    fedaim.run(federation, tmp_path, overrides=TINY)
    assert scores_and_models(tmp_path) == scores_and_models(finished_run)


def test_a_folder_that_holds_something_else_is_left_alone(cli, federation, finished_run, tmp_path):
    before, command = scores_and_models(finished_run), ("run", federation, *as_flags(TINY), "--out")
    assert "holds a different run (seed was 0 and is now 1)" in cli(*command, finished_run, "--set", "seed=1").error
    error = cli(*command, finished_run, "--set", "clients.site-a.limit=9").error
    assert "data.site-a has changed" in error and f"--from {finished_run}" in error
    with RunFolder(finished_run).claim({}):
        assert "another fedaim is using it" in cli(*command, finished_run).error
    assert cli(*command, finished_run).code == 0 and scores_and_models(finished_run) == before
    (tmp_path / "report.html").write_text("mine")
    assert "is not from a run" in cli(*command, tmp_path).error and (tmp_path / "report.html").read_text() == "mine"


def test_a_finished_site_keeps_its_weights_once(finished_run):
    state, model = (finished_run / name for name in ("state/site-a.safetensors", "clients/site-a/model.safetensors"))
    assert state.stat().st_size < model.stat().st_size / 10 and not list(finished_run.rglob("*.spare"))
