"""After a withdrawal, every weight is what it would have been without that patient."""

import json
import shutil
from itertools import count
from pathlib import Path

import pytest

import fedaim
from fedaim import FedaimError
from fedaim.clients.site import Site
from fedaim.federation.protocol import AFRESH
from fedaim.machine.caches import cache_folder
from fedaim.storage.run_folder import RunFolder
from fedaim.storage.site_record import SiteRecord
from tests.federation.clinics import BRIEF, NOISE, deploy, result_of, rows_from, run, spent, text_of, write_site
from tests.support import contents_of

MARKER = "okonkwo"
# The stages are averaged, so that the patient reaches every site's own model.
PLAIN = {"rounds": 2, "model.average_stages": True}
LISTED = {"clients.a.exclude": "gone.txt"}


def write_sites(folder, with_patient=True, names="ab"):
    for place, name in enumerate(names):
        write_site(folder, name, [row | {"group": f"P{row['image']}"} for row in rows_from(7000 + 100 * place)])
    if with_patient:
        write_site(folder, "a", [{"image": 7050}], "unused.jsonl")
        (folder / "a/7050.png").replace(folder / f"a/{MARKER}.png")
        row = {"image": f"{MARKER}.png", "split": "train", "group": MARKER, "question": MARKER, "answer": MARKER}
        with (folder / "a/texts.jsonl").open("a") as file:
            file.write("\n" + json.dumps(row))
    (folder / "gone.txt").write_text(MARKER)
    return folder


def weights_in(out):
    found = {path.parent.name: path.read_bytes() for path in out.rglob("clients/*/model.safetensors")}
    return found | {"server": next(out.rglob("aimnet.safetensors")).read_bytes()}


def holders_of_marker(out):
    return [path for path, content in contents_of(out).items() if MARKER.encode() in content]


def cached(digests):
    return [path for digest in digests for path in cache_folder().glob(f"features-v*/*/*/{digest}*")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = write_sites(tmp_path_factory.mktemp("withdrawal"), with_patient=False)
    run(folder, "never", "ab", overrides=PLAIN)
    run(write_sites(folder), "r1", "ab", overrides=PLAIN)
    return folder


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


def test_a_withdrawn_patient_leaves_no_trace(cli, folder, replies):
    before, never = (SiteRecord.of(RunFolder(folder / out), "a").trained for out in ("r1", "never"))
    assert cached(before - never) and holders_of_marker(folder / "r1")
    metrics = run(folder, "r2", "ab", "r1", PLAIN | LISTED)
    assert weights_in(folder / "r2") == weights_in(folder / "never") != weights_in(folder / "r1")
    assert not holders_of_marker(folder / "r2") and not cached(before - never) and cached(never)
    assert [site for site, reply in replies if AFRESH in reply.content.metric_records.get("numbers", ())] == ["a"]
    assert [client["forgotten_ancestors"] for client in metrics["clients"].values()] == [1, 1]
    assert "its weights remember none of it" in text_of(folder / "r2/report.html")
    assert cli("audit", folder / "r2").code == 0
    page = text_of(folder / "r2/audit.html")
    assert "a withdrew 1 file, of which 1 had been trained on" in page and "still held by the folders of r1" in page

    run(folder, "r3", "ab", "r2", PLAIN | LISTED)  # once forgotten, the patient costs no second start
    assert weights_in(folder / "r3")["server"] != weights_in(folder / "never")["server"]
    assert result_of(folder / "r3", "b")["forgotten_ancestors"] == 1 and not holders_of_marker(folder / "r3")


@pytest.mark.parametrize("listed", [f"{MARKER}.png", "a name that the record does not know"])
def test_a_patient_who_was_deleted_first_is_forgotten_too(folder, listed):
    (write_sites(folder, with_patient=False) / f"a/{MARKER}.png").unlink()
    (folder / "gone.txt").write_text(listed)
    run(folder, "r2", "ab", "r1", PLAIN | LISTED)
    assert weights_in(folder / "r2") == weights_in(folder / "never")


def test_a_held_out_patient_costs_no_fresh_start(folder):
    (folder / "gone.txt").write_text("P7000")
    assert run(folder, "r2", "ab", "r1", PLAIN | LISTED)["clients"]["a"]["forgotten_ancestors"] == 0
    assert "7000.png" not in (folder / "r2/state/a.json").read_text()


def test_a_site_that_has_left_is_forgotten_when_the_run_is_told_to(cli, folder):
    run(folder, "alone", "b", overrides=PLAIN)
    file, settings = folder / "federation.toml", BRIEF | PLAIN
    for old, forget, complaint in ((folder / "r1", "c", "no site named 'c'"), (None, "a", "needs --from")):
        with pytest.raises(FedaimError, match=complaint):
            fedaim.run(file, folder / "r2", overrides=settings, start_from=old, forget=[forget])
    fedaim.run(file, folder / "r2", overrides=settings, start_from=folder / "r1", forget=["a"])
    assert weights_in(folder / "r2") == weights_in(folder / "alone") and not holders_of_marker(folder / "r2")
    assert not cached(SiteRecord.of(RunFolder(folder / "r1"), "a").files)
    assert cli("audit", folder / "r2", "--json").json["fresh_starts"][0]["sites"] == ["a"]


@pytest.mark.slow
def test_deployed_every_site_starts_afresh_also_one_that_was_away_and_keeps_what_it_spent(folder):
    deploy(write_sites(folder, names="abc"), "d1", dict.fromkeys("abc"), overrides=NOISE | PLAIN)
    earlier = dict.fromkeys("ab", "d1")
    assert deploy(folder, "noised", earlier, "d1/server", NOISE | LISTED)["a"]["epsilon"] == pytest.approx(spent(3))
    deploy(folder, "d2", earlier, "d1/server", PLAIN | LISTED)
    assert weights_in(folder / "d2") == weights_in(folder / "never") and not holders_of_marker(folder / "d2")
    for name in ("server/server/origin.safetensors", "b/origin/b.safetensors"):
        assert (folder / "d2" / name).stat().st_size < 2000  # no weights are left in it
    results = deploy(folder, "d3", {"b": "d2", "c": "d1"}, "d2/server", PLAIN)
    assert results["c"]["forgotten_ancestors"] == 1
    assert (
        (folder / "d3/c/origin/c.safetensors").stat().st_size
        < 2000
        < (folder / "d3/b/origin/b.safetensors").stat().st_size
    )


def test_a_site_trains_nothing_for_a_server_that_does_not_start_afresh(folder, monkeypatch):
    monkeypatch.setattr("fedaim.server.state.ServerState.start_afresh", lambda *_: False)
    monkeypatch.setattr(Site, "_train", lambda site, *_: pytest.fail("It trained."))
    with pytest.raises(FedaimError, match="a new run with --forget a"):
        run(folder, "r2", "ab", "r1", PLAIN | LISTED)
    assert not holders_of_marker(folder / "r2")


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_kill_at_any_write_still_forgets(folder, monkeypatch):
    replace = Path.replace
    for fatal in count():
        out, writes = f"killed{fatal}", count()

        def dying(draft, path, writes=writes, fatal=fatal):
            if next(writes) == fatal:
                raise Killed
            return replace(draft, path)

        with monkeypatch.context() as patched:
            patched.setattr(Path, "replace", dying)
            try:
                run(folder, out, "ab", "r1", PLAIN | LISTED)
            except Killed:
                has_trained = (folder / out / "state/b.safetensors").exists()
            else:
                pytest.fail("It was never killed.")
        run(folder, out, "ab", "r1", PLAIN | LISTED)
        assert weights_in(folder / out) == weights_in(folder / "never") and not holders_of_marker(folder / out), fatal
        if has_trained:  # from here on it is an ordinary run
            break
