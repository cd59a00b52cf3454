"""Membership and `--from`, as separate processes over TLS."""

import re
import shutil
import sys
from datetime import timedelta

import pytest

from benchmarks.stock_flower import free_port
from fedaim import FedaimError
from fedaim.data.demo import write_demo, write_site
from fedaim.federation.protocol import fingerprint
from fedaim.launch.deploy import certificates, consent
from fedaim.launch.deploy.contact import expiry_note
from fedaim.launch.deploy.kits import open_kit
from fedaim.launch.deploy.membership import next_agreement
from tests.support import TINY, as_flags, contents_of

LEARNS = {"topology": "hfl", "rounds": 2, "training.steps": 20, "training.learning_rate": 0.01, "model.dropout": 0}


def add_scenes(site):
    """Eight for training and one for testing. The files now also list the old test images for training."""
    write_site(new := site / "images/new", "vqa", 10, seed="new")
    train, test = (site / f"questions_{split}.csv" for split in ("train", "test"))
    more = [(new / path.name).read_text().replace("scene_", "new/images/scene_") for path in (train, test)]
    train.write_text(train.read_text() + "".join(text.partition("\n")[2] for text in (test.read_text(), more[0])))
    test.write_text(more[1])


@pytest.mark.slow
def test_a_year(cli, deploy, processes, tmp_path):
    file = write_demo(tmp_path / "data", dict.fromkeys("abcd", "vqa"), scene_count=20)
    founders = file.with_name("founders.toml")
    founders.write_text(file.read_text().rpartition("[[clients]]")[0])
    year, kits = deploy(founders, overrides=LEARNS), tmp_path / "kits"
    year.start("server", *"abc")
    processes.all_succeed()
    untouched = [*(year.kit(name) for name in "ab"), *(tmp_path / name for name in ("server", *"abc"))]
    before = [contents_of(folder) for folder in untouched]

    add_scenes(file.parent / "a")
    assert cli("keygen", "--out", tmp_path / "own").code == 0
    assert cli("invite", kits, "d", "--task", "vqa", "--key", tmp_path / "own/public.pem").code == 0
    assert not (year.kit("d") / "private.key").exists()
    assert cli("revoke", kits, "c").code == cli("renew", kits).code == 0
    shutil.copy(tmp_path / "own/private.key", year.kit("d"))

    def command(name, *flags):
        earlier = ("--from", tmp_path / name) if name != "d" else ()
        return *year.arguments(name)[:-1], tmp_path / "next" / name, *earlier, *flags

    processes.start("server", sys.executable, "-m", "fedaim", *command("server"))
    processes.wait_for("server", "Waiting for a, b, d")
    assert "has been revoked" in cli(*command("c")).error
    shown = cli(*command("a")).error
    assert "concept map also goes to d" in shown and "- d joins" in shown and "- c leaves" in shown
    assert not (tmp_path / "next/a").exists() and "--accept" in cli(*command("a", "--accept", "yes")).error
    code = re.search(r"--accept (\w+)", shown)[1]
    for name in "abd":  # d was invited before c left
        processes.start(name, sys.executable, "-m", "fedaim", *command(name, "--accept", code))
    processes.all_succeed()

    assert [contents_of(folder) for folder in untouched] == before
    assert "A withdrawn key of c was refused" in processes.log("server")
    assert list(year.metrics("next/server")) == ["a", "b", "d"]
    for name, leeway in (("a", 5 / 6), ("b", 1 / 3)):  # a third of a's images are new to its model
        first, last = (record["loss"] for record in year.metrics(name)[name]["rounds"])
        assert year.metrics(f"next/{name}")[name]["rounds"][0]["loss"] < last + (first - last) * leeway
    assert year.metrics("next/a")["a"]["images"] == {"train": 24, "val": 2, "test": 3}
    assert cli(*command("a")).code == 0  # what it accepted is remembered


@pytest.fixture
def kits(cli, federation, tmp_path):
    assert (
        cli("provision", federation, *as_flags(TINY), "--address", f"localhost:{free_port()}", "--out", tmp_path).code
        == 0
    )
    return tmp_path


def about(kits):
    agreement = next_agreement(open_kit(kits / "server", for_server=True))
    return {"agreement": fingerprint(agreement), "terms": consent.offer(agreement)}


def test_a_site_is_shown_that_it_would_share_more(cli, kits):
    kit = open_kit(kits / "sites/site-a", for_server=False)
    assert consent.on_servers_terms(kit, about(kits)) is kit
    sharing = as_flags({f"clients.site-{site}.share_decoder": True for site in "ab"})
    assert "share_decoder was False and becomes True" in cli("amend", kits, *sharing).out
    with pytest.raises(
        FedaimError, match=r"This site begins to share its decoder, with site-b, unmasked\. It can reveal"
    ):
        consent.on_servers_terms(kit, about(kits))
    code = about(kits)["agreement"][:20]
    assert consent.on_servers_terms(kit, about(kits), code).member.share_decoder
    assert cli("amend", kits, "--set", "rounds=9").code == 0
    for forged in (about(kits), about(kits) | {"agreement": code}, {"agreement": code, "terms": {"clients": 1}}):
        with pytest.raises(FedaimError):
            consent.on_servers_terms(kit, forged, code)
    assert "cannot change" in cli("amend", kits, "--set", "features.grid=7").error


def test_one_key_is_replaced_and_can_never_return(cli, kits):
    others, old = contents_of(kits / "sites/site-b"), open_kit(kits / "server", for_server=True)
    assert cli("rekey", kits, "site-a").code == 0
    new = open_kit(kits / "server", for_server=True)
    own = certificates.public_bytes(open_kit(kits / "sites/site-a", for_server=False).private_key()).decode()
    assert new.sites == old.sites | {"site-a": own} != old.sites and list(new.revoked.values()) == ["site-a"]
    assert contents_of(kits / "sites/site-b") == others and new.agreement == old.agreement
    (kits / "old.pem").write_text(old.sites["site-a"].replace("\n", "\r\n"))
    assert "was withdrawn" in cli("rekey", kits, "site-a", "--key", kits / "old.pem").error
    assert "public key" in cli("rekey", kits, "site-a", "--key", kits / "sites/site-a/private.key").error
    assert "Did you mean" in cli("revoke", kits, "site_a").error
    assert "two clients are named" in cli("invite", kits, "Site-A", "--task", "vqa").error


def test_revoking_the_last_site_of_a_task_leaves_terms_that_can_run(cli, kits):
    assert cli("revoke", kits, "site-c").code == 0
    assert next_agreement(open_kit(kits / "server", for_server=True)).topology == "hfl"


def test_a_certificate_is_warned_of_in_time_and_renewed(cli, kits, monkeypatch):
    site, server = open_kit(kits / "sites/site-a", for_server=False), open_kit(kits / "server", for_server=True)
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "VALID_FOR", timedelta(days=80, hours=1))
        assert cli("renew", kits).code == 0
    assert "expires in 80 days" in expiry_note(site, {"expires": server.expires().isoformat()})
    assert cli("renew", kits).code == 0 and expiry_note(site, {"expires": server.expires().isoformat()}) is None


def test_released_kits_take_a_new_member_and_a_new_authority(cli, released):
    kits = released / "kits"
    assert cli("invite", kits, "e", "--task", "vqa").code == 0
    founder, newcomer = (open_kit(kits / "sites" / name, for_server=False) for name in "de")
    assert newcomer.member.decoder == founder.member.decoder and newcomer.agreement.model == founder.agreement.model
    assert "add --new-authority" in cli("renew", kits).error
    assert "Every site must put" in cli("renew", kits, "--new-authority").out
    authority, certificate = (certificates.read_certificate(kits / "server" / n) for n in ("ca.pem", "server.pem"))
    certificate.verify_directly_issued_by(authority)
