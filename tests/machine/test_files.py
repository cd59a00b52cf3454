"""Who can read a run, what a failed write advises, and what differs on Windows."""

import errno
import os
import stat
import sys
from unittest.mock import patch

import pytest

from fedaim import FedaimError
from fedaim.storage.files import write_atomically
from fedaim.storage.run_folder import RunFolder
from fedaim.training import data_parallel


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
@pytest.mark.parametrize(("before", "after"), [(None, 0o700), (0o755, 0o700), (0o1777, 0o1777)])
def test_a_run_is_private_to_its_owner(tmp_path, before, after):
    folder, umask = RunFolder(tmp_path / "run"), os.umask(0o022)
    if before:
        folder.root.mkdir()
        folder.root.chmod(before)
    with folder.claim({"kind": "run"}):
        write_atomically(folder.report, "a thumbnail")
    assert os.umask(umask) == 0o022 and mode_of(folder.root) == after
    assert after == 0o700 or mode_of(folder.report) == 0o600


@pytest.mark.parametrize(
    ("code", "advice"),
    [(errno.ENOSPC, "Free some space"), (errno.EACCES, "who may write"), (errno.EROFS, "a disk that")],
)
def test_a_failed_write_gives_advice_that_fits(tmp_path, code, advice):
    with patch("os.open", side_effect=OSError(code, os.strerror(code))), pytest.raises(FedaimError) as failure:
        write_atomically(tmp_path / "page.html", "")
    assert advice in str(failure.value) and ("Free" in str(failure.value)) == (code == errno.ENOSPC)


def test_a_file_or_a_folder_in_the_way_is_named(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    for name, advice in (("file/page.html", "A file stands"), ("folder", "Name a file")):
        with pytest.raises(FedaimError, match=advice):
            write_atomically(tmp_path / name, "")


def test_a_run_whose_data_has_changed_points_to_going_on(tmp_path):
    folder = RunFolder(tmp_path)
    with folder.claim({"kind": "run", "data": {"a": "before"}}), pytest.raises(FedaimError, match="with --from"):
        folder.check({"kind": "run", "data": {"a": "after"}})


def test_on_windows_a_killed_run_is_not_taken_for_a_running_one(tmp_path):
    folder = RunFolder(tmp_path)
    with folder.claim({"kind": "run"}), patch.object(sys, "platform", "win32"):
        assert folder.is_claimed()
    (tmp_path / ".lock").touch()
    with patch.object(sys, "platform", "win32"):
        assert not folder.is_claimed()


def test_on_windows_several_processes_assemble(monkeypatch):
    monkeypatch.delattr(os, "uname", raising=False)
    monkeypatch.setattr(sys, "platform", "win32")
    launched = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    with patch.dict(os.environ, launched), patch.object(data_parallel, "distributed") as distributed:
        distributed.get_rank.return_value = 0
        with data_parallel.assembled() as is_site:
            assert is_site and "GLOO_SOCKET_IFNAME" not in os.environ
