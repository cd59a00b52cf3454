import json
from unittest.mock import patch

import numpy as np
import pytest

from fedaim.eval.comparison import Comparison, headline
from fedaim.eval.results import ClientResult
from fedaim.launch.deploy.kits import open_kit
from fedaim.launch.deploy.server import _aggregates
from fedaim.server.state import ServerState
from fedaim.storage.run_folder import RunFolder
from tests.support import TINY, as_flags


def result(by_image, **more):
    total, count = np.sum(by_image, axis=0)
    return ClientResult(
        name="a",
        task="vqa",
        decoder="butd",
        images={},
        rounds=[],
        test={"accuracy": total / count},
        by_image=by_image,
        **more,
    )


@pytest.mark.parametrize(("shift", "verdict"), [(2, "gained"), (-2, "lost"), (0, "no detectable difference")])
def test_the_interval_is_paired_and_as_wide_as_theory_says(shift, verdict):
    generator = np.random.default_rng(1)
    alone, noise = generator.uniform(0, 300, 400), generator.normal(size=400)
    federated = alone + 3 * (shift + 10 * (noise - noise.mean()) / noise.std())
    arms = {"alone": [result([(x, 3) for x in alone])], "federated": [result([(x, 3) for x in federated])]}
    comparison = Comparison.of(arms)
    assert comparison.interval == pytest.approx((shift - 0.98, shift + 0.98), abs=0.06)  # 1.96 x 10 / sqrt(400)
    assert comparison.verdict == verdict and verdict in comparison.sentence


@pytest.mark.parametrize(
    ("lows", "expected"),
    [
        ([1], "paid off for s0: accuracy was 50.0 alone and 52.0 federated."),
        ([1, 1], "paid off for both sites: average accuracy"),
        ([-1, -1], "made no clear difference to any of the 2 sites: "),
        ([1, -1, -9, 1], "paid off for 2 of 4 sites, harmed s2 and made no clear difference to s1: "),
    ],
)
def test_the_headline_names_losses_and_doubts_beside_gains(lows, expected):
    scores = {"alone": [50], "federated": [52]}
    comparisons = [Comparison(f"s{i}", "accuracy", scores, (low, low + 4)) for i, low in enumerate(lows)]
    assert headline(comparisons).startswith(f"Joining {expected}")


@pytest.mark.parametrize(("groups", "verdict"), [(1, "no verdict"), (9, "no verdict"), (10, "gained")])
def test_it_is_groups_that_must_be_enough_for_an_interval_and_a_verdict(groups, verdict):
    numbers = [image % groups for image in range(200)]
    federated = result([(50 + image, 1) for image in range(200)], groups=numbers)
    comparison = Comparison.of({"alone": [result([(0, 1)] * 200, groups=numbers)], "federated": [federated]})
    on_server = Comparison.shared_by(federated, federated.test | comparison.to_share())
    assert comparison.verdict == on_server.verdict == verdict
    if verdict == "no verdict":
        assert federated.interval is comparison.summary()["gain_ci95"] is None
        assert f"200 images from only {groups} group" in comparison.sentence
        assert headline([comparison]).startswith("Joining cannot be judged for a: ")


@pytest.mark.parametrize(("flaw", "reason"), [("kept_alone", "with 1 of 2 seeds it kept"), ("fine_tuned", "favours")])
def test_arms_that_release_0_2_treated_differently_get_no_verdict(flaw, reason):
    better = [(50 + image, 1) for image in range(20)]
    arms = {"alone": [result([(0, 1)] * 20)] * 2, "federated": [result(better), result(better, **{flaw: True})]}
    assert Comparison.of(arms).verdict == "no verdict" and reason in Comparison.of(arms).sentence


def test_a_site_that_kept_its_own_model_in_release_0_2_is_told_so_everywhere(cli, released_0_2):
    out = released_0_2 / "comparison"
    federated = out / "runs/seed-0/federated"
    stored = federated / "state/a.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"kept_alone": True, "best_round": None}))
    said = cli("compare", released_0_2 / "shared.toml", "--out", out, "--seeds", 1, "--quick").out
    assert "There is no verdict for a: it kept the model that it trained alone" in said
    clients = json.loads((out / "compare.json").read_text())["clients"]
    assert [name for name, found in clients.items() if found["kept_alone"]] == ["a"]
    for page in (folder / name for folder in (out, federated) for name in ("report.html", "summary.html")):
        assert "a kept the model that it trained alone" in page.read_text()
    for site in "ab":
        assert cli("export", federated / "clients" / site, "--out", out / site).code == 0
        card = (out / site / "README.md").read_text()
        assert ("federated-learning" in card) == ("sites' data shaped" in card) == (site == "b")
        assert ("was trained alone" in card) == (site == "a")


def test_a_server_of_release_0_2_knows_a_kept_model_by_its_missing_round(released_0_2):
    folder, kit = RunFolder(released_0_2 / "deployed/server"), open_kit(released_0_2 / "kits/server", for_server=True)
    sent = {"alone": 750, "gain_low": 0, "gain_high": 0}
    state = ServerState.load(folder.server)
    state.results = {"a": sent | {"CIDEr": 750}, "d": sent | {"accuracy": 750, "best_round": 2}}
    results = {result.name: result for result in _aggregates(kit, state, folder)}
    verdicts = [Comparison.shared_by(results[name], numbers).verdict for name, numbers in state.results.items()]
    assert verdicts == ["no verdict", "no detectable difference"]


def test_compare_trains_every_arm_and_reuses_finished_runs(cli, federation, finished_run, tmp_path):
    command = ("compare", federation, "--out", tmp_path, *as_flags(TINY), "--seeds", 1)
    assert (first := cli(*command, "--quick")).code == 0
    assert "pooled" not in (tmp_path / "summary.html").read_text().partition("<body>")[2]
    trained = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}
    assert cli(*command, "--ablation").code == 0
    assert {path: path.stat().st_mtime_ns for path in trained} == trained

    clients = json.loads((tmp_path / "compare.json").read_text())["clients"]
    run = json.loads((finished_run / "metrics.json").read_text())["clients"]
    for name, found in clients.items():
        assert {"baseline", "aligning", "integrating", "alone", "pooled"} < found.keys()
        assert found["federated"] == run[name]["test"][found["metric"]]
        assert (found["gain_ci95"], found["verdict"]) == (None, "no verdict")
        assert f"{name} will get no verdict: its test split has only 3 images" in first.err
        assert f"There is no verdict for {name}: its test split has only 3 images" in first.out
    assert not clients["site-c"]["on_test_sets"]
    assert clients["site-c"]["floor"] == run["site-c"]["assessment"]["floor"] > 0
    data = federation.parent / "site-b"
    files = "--images", data / "images", "--test", data / "captions_test.json", "--out", tmp_path / "e", "--json"
    with patch("fedaim.eval.captions.usual_metrics", lambda: ["CIDEr"]):
        abroad = cli("evaluate", tmp_path / "runs/seed-0/alone/site-a/clients/site-a", *files).json["CIDEr"]
    assert clients["site-a"]["on_test_sets"]["alone"] == {"site-a": clients["site-a"]["alone"], "site-b": abroad}
    baseline = json.loads((tmp_path / "runs/seed-0/baseline/site-a/clients/site-a/model.json").read_text())
    assert not baseline["settings"]["aligning"] and not baseline["settings"]["integrating"]
    page = (tmp_path / "report.html").read_text()
    assert page.index("Did joining pay off?") < page.index("Scores and traffic") < page.index("at other sites?")
    assert "left a site." not in page and "were trained on together" in page
