import json
from unittest.mock import patch

import numpy as np
import pytest

from fedaim.eval.comparison import Comparison, headline
from fedaim.eval.results import ClientResult
from tests.support import TINY, as_flags


def result(by_image):
    total, count = np.sum(by_image, axis=0)
    return ClientResult(
        name="a", task="vqa", decoder="butd", images={}, rounds=[], test={"accuracy": total / count}, by_image=by_image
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


def test_compare_trains_every_arm_and_reuses_finished_runs(cli, federation, finished_run, tmp_path):
    command = ("compare", federation, "--out", tmp_path, *as_flags(TINY), "--seeds", 1)
    assert cli(*command, "--quick").code == 0
    trained = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}
    assert cli(*command, "--ablation").code == 0
    assert {path: path.stat().st_mtime_ns for path in trained} == trained

    clients = json.loads((tmp_path / "compare.json").read_text())["clients"]
    run = json.loads((finished_run / "metrics.json").read_text())["clients"]
    for name, found in clients.items():
        assert {"baseline", "aligning", "integrating", "alone", "pooled"} < found.keys()
        assert found["federated"] == run[name]["test"][found["metric"]]
        assert found["gain_ci95"][0] <= found["federated"] - found["alone"] + 1e-9 <= found["gain_ci95"][1] + 2e-9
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
