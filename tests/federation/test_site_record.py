"""A site's record lasts through every run that goes on from another."""

import json
import re
import shutil

import pytest

import fedaim
from fedaim import FedaimError
from fedaim.eval.results import ClientResult
from fedaim.settings.base import SPLITS
from fedaim.storage.lineage import Lineage
from fedaim.storage.run_folder import RunFolder
from fedaim.storage.site_record import SiteRecord
from tests.data.sites import load_site
from tests.federation.clinics import (
    deploy,
    images_tested,
    pages_of,
    result_of,
    rows_from,
    run,
    spent,
    text_of,
    write_site,
)
from tests.support import STORED

SWAPPED = {"train": "test", "test": "train", "val": "val"}


def with_sites(folder):
    for place, name in enumerate("abc"):
        write_site(folder, name, rows_from(100 * place))
    return folder


def swap_splits_of_a(folder):
    write_site(folder, "a", [row | {"split": SWAPPED[row["split"]]} for row in rows_from(0)])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """`a` sits out r2, and comes back to r3 with its training and test rows swapped."""
    folder = with_sites(tmp_path_factory.mktemp("returning"))
    run(folder, "r1", "ab")
    run(folder, "r2", "b", "r1")
    swap_splits_of_a(folder)
    run(folder, "r3", "ab", "r2")
    return folder


@pytest.fixture
def folder(runs, tmp_path):
    return shutil.copytree(runs, tmp_path / "copy")


def test_a_site_that_sat_a_run_out_does_not_get_its_budget_back(cli, runs):
    audited = cli("audit", runs / "r3", "--json").json["sites"]
    for name, rounds in (("a", 2), ("b", 3)):
        assert audited[name]["epsilon"] == result_of(runs / "r3", name)["epsilon"] == pytest.approx(spent(rounds))


def test_a_site_that_sat_a_run_out_keeps_its_splits(runs):
    assert images_tested(runs / "r3", "a") == images_tested(runs / "r1", "a") == {"0.png", "4.png"}
    assert json.loads((runs / "r3/metrics.json").read_text())["warnings"] == []


def test_a_site_that_comes_back_under_another_name_owes_what_it_spent(folder):
    (folder / "a").rename(folder / "z")
    metrics = run(folder, "r4", "zc", "r2")
    assert [client["epsilon"] for client in metrics["clients"].values()] == pytest.approx([spent(2), spent(1)])
    assert "4 of z's 4 test images were among a's training images in an earlier run" in metrics["warnings"][0]


def test_after_a_file_of_weights_no_epsilon_is_ever_stated(cli, folder):
    for out, old in (("r4", "r1/server/aimnet.safetensors"), ("r5", "r4")):
        assert run(folder, out, "a", old)["clients"]["a"]["epsilon"] is None
        assert cli("audit", folder / out, "--json").json["sites"]["a"]["epsilon"] is None
    assert all("a's held-out images may have been trained on" in page for page in pages_of(folder / "r5", "a"))


@pytest.mark.parametrize("lost", ["r2/origin/a+record.json", "r2/state/b+record.json"])
def test_a_lost_record_is_not_taken_for_an_empty_one(folder, lost):
    (folder / lost).unlink()
    with pytest.raises(FedaimError, match=r"\+record\.json: (is missing|cannot be read)"):
        run(folder, "r4", "ab", "r2")


def test_the_audit_names_its_run_and_the_earlier_ones(cli, runs, tmp_path):
    first = cli("audit", runs / "r1", "--json").json["sites"]["a"]
    found = cli("audit", runs / "r3", "--json", "--out", tmp_path / "page.html").json
    page, names = text_of(tmp_path / "page.html"), ["r1 (1 round, 2 sites)", "r2 (1 round, 1 site)"]
    assert found["ancestors"] == names and f"goes on from {names[0]} and {names[1]}" in page
    assert "is not counted in this page's totals" in page and "Run “r3”, begun on 2" in page
    sent = {"run": names[0], "noise": 5, "updates": 1, "messages": first["messages"], "bytes": first["bytes"]}
    assert (
        found["sites"]["a"]["earlier_runs"] == [sent | {"in_sum": 0, "in_message": 0}] and f"{first['bytes']:,}" in page
    )


def test_the_audit_says_that_no_epsilon_holds_after_a_run_without_noise(cli, folder):
    run(folder, "plain", "a", overrides={})
    run(folder, "r4", "ab", "plain")
    assert cli("audit", folder / "r4").code == 0
    page = text_of(folder / "r4/audit.html")
    assert "For a's data no epsilon holds. It sent updates without noise" in page and f"{spent(1):.3g}" in page


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    folder = with_sites(tmp_path_factory.mktemp("deployed"))
    deploy(folder, "r1", {"a": None, "b": None})
    deploy(folder, "r2", {"b": "r1"}, "r1/server")
    swap_splits_of_a(folder)
    return folder


def test_a_deployed_site_comes_back_from_its_own_folder_and_its_server_counts_every_run(cli, deployed):
    results = deploy(deployed, "r3", {"a": "r1", "b": "r2", "c": None}, "r2/server")
    totals = pytest.approx([spent(2), spent(3), spent(1)])
    assert [result["epsilon"] for result in results.values()] == totals
    assert [site["epsilon"] for site in cli("audit", deployed / "r3/server", "--json").json["sites"].values()] == totals
    assert images_tested(deployed / "r3/a", "a") == {"0.png", "4.png"}


@pytest.mark.parametrize("sites", [{"a": None}, {"b": "r1"}], ids=["no --from", "an outdated --from"])
def test_a_deployed_site_whose_record_lacks_a_run_stops_or_warns(deployed, tmp_path, sites):
    with pytest.raises(FedaimError, match="its epsilon would be understated"):
        deploy(deployed, tmp_path / "noised", sites, "r2/server")
    (result,) = deploy(deployed, tmp_path / "plain", sites, "r2/server", {}).values()
    assert "whose folder it did not go on from" in result["warnings"][0]


def test_a_deployed_site_is_told_that_its_server_began_from_a_file(cli, deployed):
    assert deploy(deployed, "r4", {"a": None}, "r1/server/server/aimnet.safetensors")["a"]["epsilon"] is None
    for party in ("a", "server"):
        assert cli("audit", deployed / "r4" / party, "--json").json["sites"]["a"]["epsilon"] is None


def test_patients_in_two_splits_are_warned_of_everywhere_for_as_long_as_they_are_held_out(tmp_path):
    write_site(tmp_path, "a", [{"image": n, "patient_id": f"p{n // 3}"} for n in range(60)])
    run(tmp_path, "r1", "a", overrides={})
    run(tmp_path, "r2", "a", "r1", {}, columns={"group": "patient_id"})
    for out in ("r1", "r2"):
        pages = pages_of(tmp_path / out, "a")
        assert all("test images belong to a patient, or other group, that has been trained on" in p for p in pages)
        assert not any(re.search(r"texts\.jsonl|\d\.png", page) for page in (pages[0], *pages[2:]))


def test_a_study_that_gains_a_file_keeps_its_split(tmp_path):
    placed = []
    for out, old, views in (("r1", None, 2), ("r2", "r1", 3)):
        write_site(tmp_path, "a", [{"image": [n + 100 * view for view in range(views)]} for n in range(30)])
        client = run(tmp_path, out, "a", old, {})["clients"]["a"]
        placed.append((client["images"], {image.split(" | ")[0] for image in images_tested(tmp_path / out, "a")}))
    assert placed[0] == placed[1] and not any("no longer has" in note for note in client["notes"])


def test_a_patient_has_one_split_over_both_tasks(tmp_path):
    write_site(tmp_path, "a", [row | {"group": f"p{n}"} for n, row in enumerate(rows_from(0))])
    captions = [row | {"caption": "a square", "group": f"p{n}"} for n, row in enumerate(rows_from(102))]
    write_site(tmp_path, "a", captions, "captions.jsonl")
    both = load_site(tmp_path, "vqa", images="a", annotations="a/texts.jsonl", also={"annotations": "a/captions.jsonl"})
    for split in SPLITS:
        assert {sample.group for sample in both.also[split]} == {sample.group for sample in both.splits[split]}


def test_test_images_that_another_site_trained_on_are_warned_of_after_it_has_gone(tmp_path):
    write_site(tmp_path, "a", rows_from(0))
    write_site(tmp_path, "b", [*rows_from(100), {"image": 0, "split": "train"}])
    assert len(run(tmp_path, "r1", "ab", overrides={})["warnings"]) == 1
    run(tmp_path, "r2", "a", "r1", {})
    for out, verb in (("r1", "(50%) are"), ("r2", "were")):
        assert all(f"1 of a's 2 test images {verb} among b's training" in p for p in pages_of(tmp_path / out, "a"))


def test_a_budget_that_0_2_gave_back_is_stated_no_more(cli, tmp_path):
    """In that run, `a` had come back, and `b` had been in all three. Its list of concepts has Windows' line ends."""
    folder = shutil.copytree(STORED / "0.2-histories", tmp_path / "copy")
    fedaim.run(folder / "federation.toml", folder / "r4", start_from=folder / "r3")
    for out, rounds in (("r3", 3), ("r4", 4)):
        audited = cli("audit", folder / out, "--json").json["sites"]
        assert [site["epsilon"] for site in audited.values()] == [None, pytest.approx(spent(rounds))]
    assert [result_of(folder / "r4", name)["epsilon"] for name in "ab"] == [None, pytest.approx(spent(4))]
    assert [len(result_of(folder / "r4", name)["warnings"]) for name in "ab"] == [1, 0]


def test_a_stored_record_opens_whole():
    folder = RunFolder(STORED / "site-record")
    record, result = SiteRecord.of(folder, "a"), ClientResult.load(folder.result("a"))
    assert (len(record.files), len(record.groups), [run.updates for run in record.runs]) == (60, 20, [1])
    assert result.earlier_runs == record.runs and "belong to a patient" in result.warnings[0]
    assert Lineage.before(folder).past_of("a").updates == 1


def test_a_result_of_0_2_warns_of_the_patients_that_it_only_noted(tmp_path):
    stored = json.loads((STORED / "0.2-histories/r3/state/a.json").read_text())
    note = "a.csv: 14 values of 'patient_id' are both in training and held out. To keep each in one split, set..."
    (tmp_path / "a.json").write_text(json.dumps(stored | {"data_notes": [note]}))
    assert "patients have been trained on" in ClientResult.load(tmp_path / "a.json").warnings[0]
