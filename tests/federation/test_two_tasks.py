"""One site with captions and questions."""

import csv
import json

import pytest
from safetensors.numpy import load_file

import fedaim
from fedaim.data.dataset import load_dataset
from fedaim.data.demo import write_demo
from fedaim.settings.file import load_federation
from fedaim.training.trainer import Trainer
from tests.models.tiny_vlm import settings_for, write_vlm
from tests.support import OPEN, as_flags, scores_and_models

ALSO = {"topology": "hfl", "clients.both.also.annotations": "both/questions.csv"}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Its questions name no split, and leave out every fourth image."""
    file = write_demo(tmp_path_factory.mktemp("data"), {"both": "captioning", "one": "captioning"}, scene_count=30)
    rows = [("image", "question", "answer")]
    for path in file.parent.glob("both/captions_*.json"):
        for text in json.loads(path.read_text())["annotations"][::3]:
            answer = "yes" if "red" in text["caption"] else "no"
            rows += [(f"scene_{text['image_id']:04}.png", "Is anything red?", answer)] * bool(text["image_id"] % 4)
    with (file.parent / "both/questions.csv").open("w") as out:
        csv.writer(out).writerows(rows)
    return file


def test_an_image_has_one_split_for_both_tasks(file):
    dataset = load_dataset(load_federation(file, ALSO).clients[0])
    for split, questions in dataset.also.items():
        assert questions and {s.image for s in questions} < {s.image for s in dataset.splits[split]}
    assert "had for captioning" in str(dataset.notes)


@pytest.mark.parametrize("decoder", ["subword", "spatial", pytest.param("vlm", marks=pytest.mark.slow)])
def test_one_model_learns_both_and_resumes(cli, file, tmp_path, monkeypatch, decoder):
    settings = {**OPEN, **ALSO, "clients.*.decoder": decoder, "clients.*.share_decoder": True}
    settings |= settings_for(write_vlm(tmp_path / "vlm")) if decoder == "vlm" else {}
    scores = fedaim.run(file, tmp_path / "run", overrides=settings)
    assert {"CIDEr", "accuracy"} <= scores["both"].keys() and "accuracy" not in scores["one"]
    folder, image = tmp_path / "run/clients/both", file.parent / "both/images/scene_0027.png"
    model, (caption, *_), answers = (
        fedaim.load_model(folder),
        *(json.loads((folder / name).read_text()) for name in ("predictions.json", "predictions-vqa.json")),
    )
    assert model.tasks == ("captioning", "vqa") and model.caption(image) == caption["caption"]
    assert model.ask(image, "Is anything red?") == answers[0]["answer"]
    data = "--images", image.parent, "--test", file.parent / "both/questions.csv", "--out", tmp_path / "scores"
    assert "accuracy" in cli("evaluate", folder, *data, "--task", "vqa", "--json").json
    assert "captioning alone" in cli("evaluate", folder.with_name("one"), *data, "--task", "vqa").error

    run_round = Trainer.run_round
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "run_round", lambda self, n: 1 / 0 if n == 2 else run_round(self, n))
        fedaim.run(file, tmp_path / "again", overrides=settings)
    fedaim.run(file, tmp_path / "again", overrides=settings)
    assert scores_and_models(tmp_path / "again") == scores_and_models(tmp_path / "run")


@pytest.mark.slow
def test_the_second_decoder_learns_at_home_and_can_be_added_later(cli, file, replies, tmp_path):
    settings = {**OPEN, "topology": "hfl", "clients.*.share_decoder": True}
    fedaim.run(file, tmp_path / "first", overrides=settings)
    fedaim.run(file, tmp_path / "both", overrides=settings | ALSO, start_from=tmp_path / "first")
    assert not any("also" in name for _, reply in replies for name in reply.content["arrays"])
    assert load_file(tmp_path / "both/clients/both/model.safetensors")["also.decoder.query.weight"].any()
    summary = cli("data", "check", file, *as_flags(ALSO), "--json").json["clients"]["both"]
    assert (summary["task"], summary["also"]["task"]) == ("captioning", "vqa")
    outcome = cli(
        "compare", file, *as_flags(settings | ALSO), "--seeds", 1, "--jobs", 1, "--out", tmp_path / "compared"
    )
    assert outcome.code == 0, outcome.err
