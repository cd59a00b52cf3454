import json

import numpy as np
from safetensors.numpy import load_file

import fedaim
from fedaim.data.demo import write_demo
from fedaim.training.choice import ModelChoice
from fedaim.training.validation import Validated
from tests.support import TINY, server_weights

WEIGHT = "predictor.meaning.weight"


def model_of(run, site):
    return load_file(run / f"clients/{site}/model.safetensors")


def clients_of(run):
    return json.loads((run / "metrics.json").read_text())["clients"]


def test_a_vqa_site_ends_with_the_captioners_average_and_sends_none_of_it(federation, replies, tmp_path):
    fedaim.run(federation, tmp_path, overrides=TINY)
    updates = [reply.content["arrays"] for _, reply in replies[3:-3]]
    assert [WEIGHT in update for update in updates] == [True, True, False] * TINY["rounds"]
    lent = model_of(tmp_path, "site-c")[f"shared.{WEIGHT}"]
    assert np.abs(lent).max() > 1e-3
    np.testing.assert_array_equal(lent, server_weights(tmp_path)[f"captioning/{WEIGHT}"])
    teacher, borrower = (clients_of(tmp_path)[site] for site in ("site-a", "site-c"))
    assert borrower["bytes_sent"] < borrower["bytes_received"] and teacher["bytes_received"] == teacher["bytes_sent"]


def test_without_a_captioner_no_predictor_travels(tmp_path):
    file = write_demo(tmp_path, dict.fromkeys("ab", "vqa"), scene_count=10)
    fedaim.run(file, tmp_path / "run", overrides={**TINY, "topology": "hfl"})
    assert {name.partition("/")[2].split(".")[0] for name in server_weights(tmp_path / "run")} == {
        "aimnet",
        "adapter",
        "detector",
    }


def test_the_rest_of_a_model_trains_the_same_without_the_predictor(federation, finished_run, tmp_path):
    fedaim.run(federation, tmp_path, overrides={**TINY, "model.predictor": False})
    for site in ("site-a", "site-c"):
        with_it, without = model_of(finished_run, site), model_of(tmp_path, site)
        assert all(np.array_equal(with_it[name], array) for name, array in without.items() if name != "reliance")
        assert clients_of(tmp_path)[site]["reliance"] is None


def test_the_predictor_weight_that_validates_best_is_saved_and_used(federation, monkeypatch, tmp_path):
    def validate(choice):
        return Validated(-abs(float(choice.model.predictor_weight) - 0.7), np.zeros((0, 2)))

    monkeypatch.setattr(ModelChoice, "validate", validate)
    fedaim.run(federation, tmp_path, overrides=TINY)
    assert [client["reliance"] for client in clients_of(tmp_path).values()] == [0.75] * 3
    assert model_of(tmp_path, "site-a")["reliance"] == 0.75
    assert "concept predictor with weight 0.75" in (tmp_path / "report.html").read_text()

    images = sorted((federation.parent / "site-a/images").iterdir())[-3:]
    saved = json.loads((tmp_path / "clients/site-a/predictions.json").read_text())
    model = fedaim.load_model(tmp_path / "clients/site-a")
    assert [model.caption(image) for image in images] == [row["caption"] for row in saved]
