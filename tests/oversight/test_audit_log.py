import hashlib
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedaim import FedaimError
from fedaim.clients.audit import AuditLog
from fedaim.storage.traffic import Traffic
from tests.support import STORED


def send(path, *rounds):
    log = AuditLog(path)
    for number in rounds:
        log.append({"type": "train", "round": number, "numbers": {"loss": 1.5}})
    return path


@pytest.fixture
def path(tmp_path):
    return send(tmp_path / "st. mary.jsonl", 1, 2, 3, 4)


@pytest.mark.parametrize("kept", [[1, 2, 3], [0, 2, 3], [0, 1, 2], [0, 2, 1, 3], [0, 1, 1, 2, 3], []])
def test_lines_that_are_removed_moved_or_repeated_show_even_after_the_site_goes_on(path, kept):
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[i] for i in kept))
    assert AuditLog(path).read().changes
    assert AuditLog(send(path, 5, 6)).read().changes


@given(data=st.data())
def test_any_changed_character_shows(tmp_path_factory, data):
    path = send(tmp_path_factory.mktemp("log") / "a.jsonl", 1, 2)
    content = bytearray(path.read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    content[place] = data.draw(st.sampled_from(b'01"x ').filter(lambda byte: byte != content[place]))
    path.write_bytes(content)
    assert AuditLog(path).read().changes


def test_a_lost_seal_shows(path):
    path.with_suffix(".seal").unlink()
    assert AuditLog(path).read().changes and AuditLog(send(path, 5)).read().changes


def test_crashes_and_windows_line_ends_are_not_taken_for_edits(path):
    seal = path.with_suffix(".seal").read_bytes()
    send(path, 5).with_suffix(".seal").write_bytes(seal)  # killed before it sealed a line
    path.write_bytes(path.read_bytes() + b'{"format": 2, "ti')  # and while it wrote one
    send(path, 6)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    found = AuditLog(path).read()
    assert (found.changes, found.cut_short, found.rounds_sent) == ([], [6], {1, 2, 3, 4, 5, 6})


def test_a_released_log_is_sealed_once_the_site_goes_on(tmp_path):
    path = shutil.copy(STORED / "a137ab0/finished/audit/a.jsonl", tmp_path / "a.jsonl")
    found = AuditLog(send(path, 5)).read()
    assert not found.changes and found.rounds_sent == {1, 2, 3, 4, 5} and found.entries[1].numbers == {"loss": None}
    path.write_bytes(path.read_bytes().replace(b'"round": 2', b'"round": 1'))
    assert AuditLog(path).read().changes


def test_a_stored_chain_and_count_still_read_and_the_chain_is_as_documented():
    folder, seal = STORED / "chained-log", "0" * 64
    for line in (folder / "north.jsonl").read_bytes().splitlines():
        assert json.loads(line)["previous"] == seal
        seal = hashlib.sha256(seal.encode() + line).hexdigest()
    found = AuditLog(folder / "north.jsonl").read()
    assert (found.changes, found.seal, found.entries[-1].numbers["accuracy"]) == ([], seal, 68)
    assert Traffic.read(folder / "traffic.json").sites["north"].bytes == 12_297_251


def test_a_log_that_cannot_be_written_gets_advice_that_fits(tmp_path):
    log = AuditLog(tmp_path / "a.jsonl")
    log.append({"type": "train", "round": 1})
    log.path.unlink()
    log.path.mkdir()
    with pytest.raises(FedaimError, match="cannot be written") as error:
        log.append({"type": "train", "round": 2})
    assert "space" not in str(error.value)
