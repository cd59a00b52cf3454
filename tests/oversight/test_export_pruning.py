"""An export holds no text that only one group had, and its card scores what it holds."""

import csv
import json
import shutil
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
from huggingface_hub import ModelCard
from PIL import Image
from safetensors.numpy import load_file

import fedaim
from tests.models.tiny_vlm import settings_for, write_vlm
from tests.support import TINY

JANE = "Jane Doe, born 1970-01-02"  # of one patient, on two images
SECRETS = (b"jane", b"1970-01", b"zebulon", b"quixby", b"a cyst and a mass")
CLIENTS = {
    "matching": 'task = "vqa"',
    "butd": 'task = "vqa"\ndecoder = "butd"',
    "shared": 'task = "vqa"\ndecoder = "ban"\nshare_decoder = true',
    "subword": 'task = "captioning"',
    "both": 'task = "captioning"\ndecoder = "spatial"\nalso = { annotations = "questions.csv" }',
}


def write_clinic(folder, clients):
    """Patient 0 has images 0 and 1. Image 2 has no group. Each test image has an answer that only Jane had."""
    questions, captions = [("image", "group", "split", "question", "answer")], [("image", "group", "split", "caption")]
    (folder / "images").mkdir()
    for n in range(34):
        pixels = np.random.default_rng(n).integers(0, 100, (16, 16, 3), np.uint8) + np.uint8(150 * (n % 2))
        Image.fromarray(pixels).save(folder / f"images/{n}.png")
        row = f"{n}.png", "" if n == 2 else f"p{max(n, 1)}", "train" if n < 14 else "val" if n < 24 else "test"
        questions.append((*row, "What is shown?", ("Ganglioma", "cyst")[n % 2]))
        captions.append((*row, ("a ganglioma is shown", "a cyst is shown")[n % 2]))
        questions += [(*row, "Whose is it?", JANE)] * (n < 2 or n >= 24)
        questions += [(*row, f"Is it Zebulon's, {'yes or no, ' * k}?", JANE) for k in range(20)] * (n < 2)
        captions += [(*row, f"{JANE} has a cyst, and it has grown since the year before")] * (n < 2)
        questions += [(*row, "What else?", "Quixby " * 12)] * (n == 2)
        captions += [(*row, "Quixby"), (*row, "a cyst and a mass")] * (n == 2)
    for name, rows in (("questions", questions), ("captions", captions)):
        for file, kept in ((name, rows), (f"{name}_test", [row for row in rows if row[2] in ("split", "test")])):
            with (folder / f"{file}.csv").open("w", newline="") as out:
                csv.writer(out).writerows(kept)
    tables = (
        f'[[clients]]\nname = "{name}"\n{lines}\nimages = "images"\nannotations = "{_texts(lines)}.csv"\n'
        for name, lines in clients.items()
    )
    head = f'topology = "{"vfl" if len(clients) > 1 else "hfl"}"\n[features]\nbackbone = "pixels"\n'
    (folder / "federation.toml").write_text(head + "".join(tables))
    return folder / "federation.toml"


def _texts(lines):
    return "questions" if "vqa" in lines else "captions"


@contextmanager
def without_java():
    with patch.dict("os.environ", PATH=""):
        yield


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    file = write_clinic(tmp_path_factory.mktemp("clinic"), CLIENTS)
    with without_java():
        fedaim.run(file, file.parent / "run", overrides=TINY | {"training.learning_rate": 0.02})
    return file.parent


def secrets_in(folder):
    files = [path for path in folder.rglob("*") if path.suffix in (".json", ".md") and "frozen" not in path.parts]
    return {secret for path in files for secret in SECRETS if secret in path.read_bytes().lower()}


def card_and_real_score(cli, clinic, model, texts):
    data = "--images", clinic / "images", "--test", clinic / f"{texts}_test.csv"
    with without_java():
        scores = cli("evaluate", model, *data, "--out", model.parent / "scores", "--json").json
    stated = {found.metric_type: found.metric_value for found in ModelCard.load(model / "README.md").data.eval_results}
    metric = "accuracy" if texts == "questions" else "CIDEr"
    return stated[metric], pytest.approx(scores[metric], abs=0.01)


@pytest.mark.parametrize("name", CLIENTS)
def test_no_text_of_one_group_is_exported_and_the_card_has_the_exports_score(cli, clinic, tmp_path, name):
    model, out = clinic / "run/clients" / name, tmp_path / "out"
    assert cli("export", model, "--out", out).code == 0
    assert secrets_in(model) and secrets_in(out) == set()
    assert "ganglioma" in (out / "model.json").read_text().lower()
    stated, real = card_and_real_score(cli, clinic, out, _texts(CLIENTS[name]))
    assert stated == real and fedaim.load_model(out).calibrated


def test_the_card_states_what_pruning_cost_and_the_other_answers_keep_their_odds(cli, clinic, tmp_path):
    model, out = clinic / "run/clients/matching", tmp_path / "out"
    own = json.loads((clinic / "run/metrics.json").read_text())["clients"]["matching"]["test"]["accuracy"]
    moved = shutil.copytree(model, tmp_path / "moved")
    assert cli("export", moved, "--out", tmp_path / "of-moved").code == 0 and not secrets_in(tmp_path / "of-moved")
    assert cli("export", model, "--out", out).code == 0
    card = ModelCard.load(out / "README.md")
    assert card.data.eval_results[0].metric_value < own and f"own model has accuracy {own:.1f}" in card.text
    assert "| `answers` | 2 | 2 |" in card.text
    answers = [json.loads((folder / "model.json").read_text())["answers"] for folder in (model, out)]
    before, after = (load_file(folder / "model.safetensors")["answer_vectors"] for folder in (model, out))
    assert np.array_equal(after, before[[answers[0].index(answer) for answer in answers[1]]])


def test_a_phrase_leaves_with_its_rows(cli, clinic, tmp_path):
    model, out = clinic / "run/clients/subword", tmp_path / "out"
    assert cli("export", model, "--out", out).code == 0
    before, after = (json.loads((folder / "model.json").read_text()) for folder in (model, out))
    assert sorted(after["phrases"]) == ["a cyst is shown", "a ganglioma is shown"] and len(before["phrases"]) == 5
    assert after["max_length"] == 5 < before["max_length"]
    assert not [
        name for name, array in load_file(out / "model.safetensors").items() if "phrase" in name and 5 in array.shape
    ]


def test_a_model_that_would_be_left_with_no_answer_is_not_exported(cli, tmp_path):
    file = write_clinic(tmp_path, {"own": 'task = "vqa"'})
    rows = "".join(f"{n}.png,Who?,person {n}\n" for n in range(20))
    (tmp_path / "questions.csv").write_text(f"image,question,answer\n{rows}")
    fedaim.run(file, tmp_path / "run", overrides=TINY | {"rounds": 1})
    assert "nothing left to say" in cli("export", tmp_path / "run/clients/own", "--out", tmp_path / "out").error


def test_a_vlm_loses_its_rare_answers_and_their_length(cli, tmp_path):
    file, out = write_clinic(tmp_path, {"own": 'task = "vqa"'}), tmp_path / "out"
    fedaim.run(file, tmp_path / "run", overrides=TINY | {"rounds": 1} | settings_for(write_vlm(tmp_path / "vlm")))
    assert cli("export", tmp_path / "run/clients/own", "--out", out).code == 0 and secrets_in(out) == set()
    before, after = (
        json.loads(path.read_text()) for path in (tmp_path / "run/clients/own/model.json", out / "fedaim/model.json")
    )
    assert sorted(after["answers"]) == sorted(after["bridge"]["answers"]) == ["Ganglioma", "cyst"]
    hint = json.loads((out / "generation_config.json").read_text())["max_new_tokens"]
    assert hint == after["longest"]["vqa"] < before["longest"]["vqa"]
    stated, real = card_and_real_score(cli, tmp_path, out, "questions")
    assert stated == real


def test_a_released_model_is_pruned_from_its_own_data_and_no_other(cli, released, released_0_2):
    data, out = ("--data", released / "plain.toml"), released / "out"
    train = released / "data/d/questions_train.csv"
    head, *rows = (line.split(",") for line in train.read_text().splitlines())
    rows = [[*row, "p1" if row[0] < "scene_0003.png" else "p2"] for row in rows]
    train.write_text("".join(",".join(row) + "\n" for row in [[*head, "group"], *rows]))
    given = [answer for answer, _ in {tuple(row[2:]) for row in rows}]
    for model in (released / "finished/clients/d", released_0_2 / "comparison/runs/seed-0/federated/clients/d"):
        shutil.rmtree(out, ignore_errors=True)
        outcome = cli("export", model, "--out", out, *data)
        assert outcome.code == 0 and "only one patient" not in outcome.err, outcome.err
        kept = json.loads((out / "model.json").read_text())["answers"]
        assert set(kept) == {answer for answer in given if given.count(answer) > 1} != set(given)
        assert fedaim.load_model(out).ask(released / "data/d/images/scene_0000.png", "What is it?") in kept
    shutil.rmtree(out)
    assert "not in its run folder" in cli("export", released / "models/ban", "--out", out, *data).error
    with train.open("a") as file:
        file.write("scene_0000.png,Who?,nobody,p1\n")
    assert "not what the model was trained on" in cli("export", model, "--out", out, *data).error
