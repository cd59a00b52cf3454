"""Files that earlier releases wrote. They must open in every later one, so never write them again."""

import json
import shutil
import sys

import pytest
from safetensors.numpy import load_file

import fedaim
from fedaim.eval.assessment import Assessment
from fedaim.storage.formats import ASSESSMENT
from tests.support import STORED, assert_goes_on_from_released

MODELS = sorted(
    path.parent.relative_to(STORED / "a137ab0")
    for place in ("models", "finished/clients", "comparison/runs/seed-0/federated/clients")
    for path in (STORED / "a137ab0" / place).glob("*/model.json")
)


def assert_same_scores_without_verdict(now, before):
    """The stored comparisons have two test images a site, which earlier releases took for enough."""
    for arm, assessment in before.get("assessments", {}).items():
        now["assessments"][arm] = {key: now["assessments"][arm][key] for key in assessment}
        for part in assessment["questions"].values():
            part["ci95"] = None
    assert {key: now[key] for key in before} == before | {"gain_ci95": None, "verdict": "no verdict"}


def test_a_stored_run_is_recognised_and_its_models_predict_as_they_did(tmp_path):
    folder = shutil.copytree(STORED / "format-1", tmp_path / "copy")
    clients = json.loads((folder / "run/metrics.json").read_text())["clients"]
    assert fedaim.run(folder / "federation.toml", folder / "run") == {name: c["test"] for name, c in clients.items()}

    image = folder / "captioner/images/scene_0009.png"
    (saved,) = json.loads((folder / "run/clients/captioner/predictions.json").read_text())
    assert fedaim.load_model(folder / "run/clients/captioner").caption(image) == saved["caption"]

    answerer, rows = fedaim.load_model(folder / "run/clients/answerer"), folder / "answerer/questions_test.csv"
    asked = [line.split(",")[:2] for line in rows.read_text().splitlines()[1:]]
    saved = json.loads((folder / "run/clients/answerer/predictions.json").read_text())
    answers = [answerer.ask(folder / "answerer/images" / name, question) for name, question in asked]
    assert answers == [row["answer"] for row in saved]


@pytest.mark.parametrize(
    ("file", "run"),
    [("plain", "finished"), ("shared", "half-finished"), ("self-critical", "half-self-critical")],
)
def test_a_released_run_goes_on_from_its_weights(released, file, run):
    fedaim.run(released / f"{file}.toml", released / run)
    assert_goes_on_from_released(json.loads((released / run / "metrics.json").read_text())["clients"], run)


def test_a_released_comparison_is_read_and_its_pooled_arm_goes_on(cli, released):
    out = released / "comparison"
    command = "compare", released / "regions.toml", "--out", out, "--seeds", 1
    before = json.loads((out / "compare.json").read_text())["clients"]
    assert cli(*command, "--quick").code == 0
    for name, now in json.loads((out / "compare.json").read_text())["clients"].items():
        assert_same_scores_without_verdict(now, before[name])
    assert cli(*command).code == 0
    results = {name: json.loads((out / f"runs/seed-0/pooled/state/{name}.json").read_text()) for name in before}
    assert_goes_on_from_released(results, "half-pooled")


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.name)
def test_a_released_model_says_the_same(cli, released, monkeypatch, path):
    monkeypatch.syspath_prepend(released)
    monkeypatch.setenv("PATH", "")  # no Java
    spec, out = json.loads((released / path / "model.json").read_text()), released / "out"
    site, test = ("d", "questions_test.csv") if spec["task"] == "vqa" else ("a", "captions_test.json")
    data = "--images", released / "data" / site / "images", "--test", released / "data" / site / test
    outcome = cli("evaluate", released / path, *data, "--out", out, "--decoder", spec["decoder"])
    sys.modules.pop("my_decoders", None)
    assert outcome.code == 0, outcome.err
    assert (out / "predictions.json").read_text() == (released / path / "predictions.json").read_text()


def test_a_run_of_0_2_that_went_on_from_another_goes_on(cli, released_0_2):
    out = released_0_2 / "half-finished"
    fedaim.run(released_0_2 / "shared.toml", out)
    assert_goes_on_from_released(json.loads((out / "metrics.json").read_text())["clients"], "half-finished", "0.2")
    assert cli("audit", out).code == cli("status", out).code == 0


def test_a_comparison_of_0_2_is_read_whole(cli, released_0_2):
    out = released_0_2 / "comparison"
    before = json.loads((out / "compare.json").read_text())["clients"]
    assert cli("compare", released_0_2 / "shared.toml", "--out", out, "--seeds", 1, "--quick").code == 0
    for name, now in json.loads((out / "compare.json").read_text())["clients"].items():
        assert_same_scores_without_verdict(now, before[name])


@pytest.mark.parametrize(("site", "test"), [("a", "captions_test.json"), ("d", "questions_test.csv")])
def test_a_model_of_0_2_says_the_same(cli, released, released_0_2, monkeypatch, site, test):
    monkeypatch.setenv("PATH", "")  # no Java
    model, out = released_0_2 / "comparison/runs/seed-0/federated/clients" / site, released_0_2 / "out"
    data = "--images", released / "data" / site / "images", "--test", released / "data" / site / test
    assert cli("evaluate", model, *data, "--out", out).code == 0
    assert (out / "predictions.json").read_text() == (model / "predictions.json").read_text()
    if site == "d":
        paths = (folder / "assessment.json" for folder in (released_0_2 / "evaluation", out))
        then, now = (Assessment.model_validate(ASSESSMENT.read(path)) for path in paths)
        for part in then.questions.values():
            part.ci95 = None  # there are too few images for one
        assert then == now.model_copy(update={"floors": {}})


@pytest.mark.parametrize("model", ["tuned", "mamba"])
def test_models_with_both_tasks_on_clips_say_the_same(cli, monkeypatch, tmp_path, model):
    monkeypatch.setenv("PATH", "")  # no Java
    monkeypatch.setenv("FEDAIM_PRECISION", "float32")
    folder, cases = (
        STORED / "frames-and-tuning",
        [("vqa", "questions_test.csv", ""), ("captioning", "captions_test.json", "-captioning")],
    )
    for task, test, suffix in cases:
        data = "--images", folder / "data/images", "--test", folder / "data" / test
        outcome = cli("evaluate", folder / model, *data, "--task", task, "--out", tmp_path / task)
        assert outcome.code == 0, outcome.err
        assert (tmp_path / task / "predictions.json").read_text() == (
            folder / model / f"predictions{suffix}.json"
        ).read_text()


def test_a_model_with_a_second_opinion_says_the_same(monkeypatch):
    monkeypatch.setenv("FEDAIM_PRECISION", "float32")
    folder = STORED / "second-opinion"
    expected = json.loads((folder / "expected.json").read_text())
    found = fedaim.load_model(folder / "model").ask_all([folder / "images" / n for n in expected], ["what colour?"])
    assert [chances for (chances,) in found] == [pytest.approx(chances, abs=0.01) for chances in expected.values()]


@pytest.mark.parametrize("site", ["a", "d", "labels", "reports"])
def test_a_model_of_0_3_says_the_same_and_is_as_sure(cli, tmp_path, site):
    folder = STORED / "0.3"
    model = fedaim.load_model(folder / "run/clients" / site)
    for then in json.loads((folder / "expected.json").read_text())[site]:
        image, question = folder / then["image"], then["question"]
        now = model.answer(image, question) if question else model.describe(image)
        assert (now.text, now.unsure) == (then["text"], then["unsure"])
        assert now.confidence == pytest.approx(then["confidence"], abs=0.01)
        assert now.labels == pytest.approx(then["labels"], abs=0.01)
    assert cli("export", folder / "run/clients" / site, "--out", tmp_path / "export").code == 0


def test_a_model_of_clips_says_the_same():
    folder = STORED / "0.3/motion"
    model, clip = fedaim.load_model(folder / "model"), sorted((folder / "clip").iterdir())
    for then in json.loads((folder / "expected.json").read_text()):
        now = model.answer(clip, then["question"]) if then["question"] else model.describe(clip)
        assert now.text == then["text"] and now.confidence == pytest.approx(then["confidence"], abs=0.01)


def test_a_run_of_0_3_is_read_whole_and_gone_on_from(cli, released):
    (released.parent / "a137ab0").symlink_to(released)
    folder = shutil.copytree(STORED / "0.3", released.parent / "0.3")
    clients = json.loads((folder / "run/metrics.json").read_text())["clients"]
    assert fedaim.run(folder / "federation.toml", folder / "run") == {name: c["test"] for name, c in clients.items()}
    assert cli("audit", folder / "run").code == cli("status", folder / "run").code == 0
    still = {"rounds": 1, "training.steps": 1, "training.learning_rate": 1e-9}
    fedaim.run(folder / "federation.toml", folder / "next", overrides=still, start_from=folder / "run")
    then, now = (load_file(folder / run / "clients/d/model.safetensors") for run in ("run", "next"))
    assert now["decoder.answer.weight"] == pytest.approx(then["decoder.answer.weight"], abs=1e-6)
