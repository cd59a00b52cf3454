import json
import shutil
import sys

import pytest
from huggingface_hub import ModelCard, constants

import fedaim
from fedaim.data.demo import write_demo
from tests.models.test_backbones import save_backbone
from tests.models.test_public_decoders import save_text_encoder
from tests.support import TINY

COMMIT = "c" * 40


@pytest.mark.parametrize("place", ["hub", "folder"])
def test_an_exported_model_answers_with_its_run_its_backbone_and_the_caches_gone(cli, monkeypatch, tmp_path, place):
    home = tmp_path / "home"
    eyes = home / (f"hub/models--lab--eyes/snapshots/{COMMIT}" if place == "hub" else "eyes")
    save_backbone(eyes, "siglip")
    (eyes / "README.md").write_text("---\nlicense: mit\n---\n")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("FEDAIM_CACHE", str(home / "cache"))
    file = write_demo(tmp_path / "data", {"my_clinic": "vqa"}, scene_count=20)
    settings = {"topology": "hfl", "features.backbone": f"lab/eyes@{COMMIT}" if place == "hub" else str(eyes)}
    settings["features.text_encoder"] = str(save_text_encoder(home / "reader"))
    fedaim.run(file, home / "run", overrides={**TINY, "rounds": 1, **settings})
    model, asked = home / "run/clients/my_clinic", ([file.parent / "my_clinic/images/scene_0003.png"], ["Is it red?"])

    assert cli("export", model, "--out", tmp_path / "out", "--license", "cc-by-4.0").code == 0
    expected = fedaim.load_model(tmp_path / "out").ask_all(*asked)
    shutil.rmtree(home)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert fedaim.load_model(moved).ask_all(*asked) == expected

    card, description = ModelCard.load(moved / "README.md"), (moved / "model.json").read_text()
    assert (card.data.license, card.data.base_model) == ("cc-by-4.0", ["lab/eyes"] if place == "hub" else None)
    data = "--images", file.parent / "my_clinic/images", "--test", file.parent / "my_clinic/questions_test.csv"
    scores = cli("evaluate", moved, *data, "--out", tmp_path / "scores", "--json").json
    assert card.data.eval_results[0].metric_value == pytest.approx(scores["accuracy"], abs=0.01)
    answers = len(json.loads(description)["answers"])
    for text in ("| mit |", "| Training | 16 |", f"| `answers` | {answers} |", "only 2 images", r"# my\_clinic"):
        assert text in card.text
    assert str(tmp_path) not in card.content + description and not (moved / "predictions.json").exists()


def test_every_released_model_exports_and_says_the_same(cli, released, monkeypatch):
    monkeypatch.syspath_prepend(released)
    monkeypatch.setenv("PATH", "")  # no Java
    places = ("models", "finished/clients", "comparison/runs/seed-0/federated/clients")
    for model in (path.parent for place in places for path in (released / place).glob("*/model.json")):
        spec, out = json.loads((model / "model.json").read_text()), released / "exported" / model.name
        outcome = cli("export", model, "--out", out, "--decoder", spec["decoder"])
        is_whole = ":" not in spec["decoder"] + spec["features"]["backbone"]
        assert outcome.code == 0 and outcome.err.count("Warning") == 2 - is_whole, outcome.err
        assert all(
            "that only one patient or image had" in text for text in (outcome.err, (out / "README.md").read_text())
        )
        assert ("95% interval" in (out / "README.md").read_text()) == (model.parent.name == "clients")
        site, test = ("d", "questions_test.csv") if spec["task"] == "vqa" else ("a", "captions_test.json")
        data = "--images", released / "data" / site / "images", "--test", released / "data" / site / test
        assert cli("evaluate", out, *data, "--out", released / "out", "--decoder", spec["decoder"]).code == 0
        assert (released / "out/predictions.json").read_text() == (model / "predictions.json").read_text()
    sys.modules.pop("my_decoders", None)


def test_a_failed_export_overwrites_nothing_and_leaves_nothing(cli, released, tmp_path):
    model, out = released / "finished/clients/d", tmp_path / "new/out"
    assert "not an empty folder" in cli("export", model, "--out", released).error
    assert "clients/a" in cli("export", released / "finished", "--out", out).error
    assert "--decoder" in cli("export", released / "models/own-answerer", "--out", out).error
    assert "cc-by-4.0" in cli("export", model, "--out", out, "--license", "ours: | all").error
    assert not list(out.parent.glob("*"))
