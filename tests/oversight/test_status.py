import json
import struct
import time

import pytest
from tensorboardX.proto.event_pb2 import Event

import fedaim
from fedaim.clients.site import Site
from fedaim.oversight.status import status
from fedaim.storage.activity import Activity
from tests.support import TINY


def test_a_run_shows_its_round_whom_it_awaits_and_the_time_left(cli, clinics, monkeypatch, tmp_path):
    seen, train = {}, Site.train

    def look_then_train(site, number, weights):
        seen[site.member.name, number] = status(tmp_path), cli("status", tmp_path).out
        return train(site, number, weights)

    monkeypatch.setattr(Site, "train", look_then_train)
    fedaim.run(clinics, tmp_path, overrides=TINY)
    (first, _), (later, shown) = seen["b", 1], seen["b", 2]
    assert (first.state, first.round, first.seconds_left) == ("running", 0, None)
    assert (later.round, later.doing) == (1, "training round 2") and later.seconds_left > 0
    assert [(site.round, site.connected, bool(site.awaited)) for site in later.sites.values()] == [
        (2, True, False),
        (1, True, True),
        (1, True, False),
    ]
    assert "awaited: is training" in shown and "The last round should end in" in shown
    assert "Finished: 3 of 3 rounds" in cli("status", tmp_path, "--follow").out


def test_the_time_left_counts_the_part_of_a_round_that_has_passed():
    activity = Activity(round_began=time.time() - 400, round_seconds=[900, 1100])
    assert activity.seconds_left(3) == pytest.approx(2600, abs=30)
    assert Activity(round_seconds=[900]).seconds_left(3) is None


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_released_folders_show_how_far_they_got_and_are_left_as_they_were(cli, released):
    before = files_in(released)
    states = {"finished": "finished", "comparison": "stopped", "half-finished": "stopped"}
    states |= {"half-self-critical": "stopped", "deployed/server": "stopped", "deployed/a": "stopped"}
    found = {folder: cli("status", released / folder, "--json").json for folder in states}
    assert {folder: shown["state"] for folder, shown in found.items()} == states
    assert all(cli("status", released / folder).code == 0 for folder in states)
    assert found["finished"]["round"] == 4 and list(found["deployed/a"]["sites"]) == ["a"]
    assert 0 < found["deployed/server"]["round"] < found["deployed/server"]["rounds"]
    assert found["comparison"]["runs"]["seed-0/pooled"]["round"] > 0
    assert files_in(released) == before and "holds no run" in cli("status", released).error


def scalars_in(folder):
    (path,) = folder.iterdir()
    content, found = path.read_bytes(), []
    while content:  # a length and its checksum, then the event and its checksum
        (length,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        found += [(value.tag, event.step, value.simple_value) for value in event.summary.value]
    return found


def test_curves_reach_tensorboard_once(cli, released, tmp_path):
    for _ in range(2):
        assert cli("status", released / "finished", "--tensorboard", tmp_path / "curves").code == 0
    rounds = json.loads((released / "finished/metrics.json").read_text())["clients"]["d"]["rounds"]
    assert scalars_in(tmp_path / "curves/d") == [
        (tag, record["round"], pytest.approx(record[key]))
        for record in rounds
        for key, tag in (("loss", "training/loss"), ("val", "validation/accuracy"))
        if record[key] is not None
    ]
