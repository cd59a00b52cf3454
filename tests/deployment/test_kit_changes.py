"""Kits change one command at a time, wholly or not at all, and no key is lost or left open in silence."""

import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from itertools import count
from pathlib import Path

import pytest

from fedaim import FedaimError
from fedaim.federation.protocol import fingerprint
from fedaim.launch.deploy import certificates, consent, contact, membership
from fedaim.launch.deploy.kits import open_kit, split_address
from fedaim.launch.deploy.server import listening
from tests.support import STORED, contents_of


@pytest.fixture
def kits(deploy):
    return deploy().folder / "kits"


def files_in(folder):
    return {path: content for path, content in contents_of(folder).items() if path.suffix != ".lock"}


def test_revocations_at_once_all_hold(kits, monkeypatch):
    sites, all_have_read = ["site-a", "site-b"], threading.Barrier(2)
    without_key = membership._without_key

    def after_the_other_has_read(*given):
        with suppress(threading.BrokenBarrierError):
            all_have_read.wait(0.3)
        return without_key(*given)

    monkeypatch.setattr(membership, "_without_key", after_the_other_has_read)
    with ThreadPoolExecutor() as pool:
        list(pool.map(membership.revoke, [kits] * 2, sites))
    assert list(open_kit(kits / "server", for_server=True).sites) == ["site-c"]


@pytest.mark.parametrize("command", ["renew --new-authority", "renew", "rekey site-a", "invite e --task vqa"])
@pytest.mark.parametrize("stays_broken", [False, True])
def test_whichever_write_fails_no_file_changes(cli, kits, monkeypatch, command, stays_broken):
    """Where the disk stays broken, or the command is killed, it is the next command that puts the files back."""
    (name, *rest), before, replace = command.split(), files_in(kits), Path.replace
    for failing in count():

        def write(draft, path, writes=count(), failing=failing):  # noqa: B008
            if (number := next(writes)) == failing or (stays_broken and number > failing):
                raise OSError(errno.ENOSPC, "No space left on device")
            return replace(draft, path)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", write)
            if cli(name, kits, *rest).code == 0:
                break
        if stays_broken and files_in(kits) != before:
            assert "cut short" in cli("server", kits / "server", "--out", kits / "out").error
            assert "has been undone" in cli("revoke", kits, "nobody").err
        assert files_in(kits) == before
    assert failing >= 3 and files_in(kits) != before


def test_a_stored_change_that_was_cut_short_is_undone(cli, kits):
    shutil.copy(STORED / "kits-undo/undo.json", kits / ".undo.json")
    shutil.copytree(kits / "sites/site-a", kits / "sites/e")
    assert cli("revoke", kits, "site-a").code == 0
    assert (kits / "server/note.txt").read_text() == "before" and not (kits / "sites/e/kit.json").exists()


def test_no_key_is_overwritten(cli, federation, kits, tmp_path):
    def is_refused(folder, *command):
        before = files_in(folder)
        return "would be lost" in cli(*command).error and files_in(folder) == before

    own, provision = tmp_path / "own", ("provision", federation, "--address", "localhost", "--out")
    assert cli("keygen", "--out", own / "sites/site-b").code == cli("keygen", "--out", kits / "sites/e").code == 0
    assert is_refused(own, *provision, own)
    assert is_refused(kits, "invite", kits, "e", "--task", "vqa")
    key = (kits / "sites/e/private.key").read_bytes()
    assert cli("invite", kits, "e", "--task", "vqa", "--key", kits / "sites/e/public.pem").code == 0
    assert (kits / "sites/e/private.key").read_bytes() == key
    shutil.copy(own / "sites/site-b/private.key", kits / "sites/site-b")
    assert is_refused(kits, "rekey", kits, "site-b")
    shutil.copy(STORED / "0.2/kits/authority/private.key", kits / "authority")
    assert is_refused(kits, "renew", kits, "--new-authority")
    shutil.move(kits / "server", tmp_path / "moved")
    assert is_refused(kits, *provision, kits)


@pytest.mark.parametrize("address", ["0.0.0.0:9443", "[::]:9443", "0", "[::ffff:0:0]"])
def test_sites_are_not_sent_to_every_interface(cli, federation, tmp_path, address):
    error = cli("provision", federation, "--address", address, "--out", tmp_path / "kits").error
    assert split_address(address)[0] in error and "--listen" in error and not (tmp_path / "kits").exists()


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_a_key_that_others_can_read_is_warned_of_wherever_it_is_used(cli, kits, caplog):
    assert "others can read" not in cli("renew", kits).err
    for party in ("authority", "sites/site-a"):
        (kits / party / "private.key").chmod(0o644)
    assert "authority/private.key: others can read" in cli("renew", kits).err
    client = cli("client", kits / "sites/site-a", "--data", kits / "none.toml", "--out", kits / "out")
    assert "site-a/private.key: others can read" in client.err
    (kits / "server/private.key").chmod(0o640)
    server = open_kit(kits / "server", for_server=True)
    with listening(server, *split_address(server.address)):
        assert "server/private.key: others can read" in caplog.text


def test_an_expired_certificate_is_named_as_that(deploy, monkeypatch):
    monkeypatch.setattr(certificates, "VALID_FOR", timedelta(hours=-1))
    deployment = deploy()
    server = open_kit(deployment.kit("server"), for_server=True)
    with listening(server, *split_address(server.address)), pytest.raises(FedaimError) as refusal:
        contact.ask_about(open_kit(deployment.kit("site-a"), for_server=False))
    assert "has expired. The organiser runs `fedaim renew`" in str(refusal.value)


def test_a_changed_list_of_concepts_is_named(kits):
    agreement, site = open_kit(kits / "server", for_server=True).agreement, kits / "sites/site-a"
    (site / "concepts.txt").write_text("kettle\n")
    about = {"agreement": fingerprint(agreement), "terms": consent.offer(agreement)}
    with pytest.raises(FedaimError, match=r"site-a.concepts\.txt was changed"):
        consent.on_servers_terms(open_kit(site, for_server=False), about)
