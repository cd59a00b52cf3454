"""Confidence, "I cannot say" and evidence."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fedaim
from fedaim.eval.reliability import reliability_of
from fedaim.training.confidence import Confidence
from fedaim.training.familiarity import Familiar
from tests.serving.running import QUESTION
from tests.support import STORED


def boastful(count, seed):
    """A model's own chances, far too high, and whether it was right."""
    rng = np.random.default_rng(seed)
    odds = rng.normal(0.3, 2, count)
    return (1 / (1 + np.exp(-2 * odds - 3))).tolist(), (rng.random(count) < 1 / (1 + np.exp(-odds))).astype(
        float
    ).tolist()


def test_a_fit_on_validation_holds_on_new_samples():
    confidence, (chances, right) = Confidence.fitted(*boastful(1_000, 0)), boastful(5_000, 1)
    stated = list(map(confidence.of, chances))
    before, after = (reliability_of(own, right, [False], True).calibration_error for own in (chances, stated))
    assert before > 15 and after < 4
    level = confidence.level_for(85)
    answered = [score for score, sure in zip(right, stated, strict=True) if sure >= level.confidence]
    assert 0.84 < np.mean(answered) < 0.9 and len(answered) > 1_500
    assert confidence.level_for(100) is None and confidence.level_for(confidence.best_accuracy)


def test_the_figures_of_a_worked_example():
    found = reliability_of([0.95, 0.95, 0.25, 0.25], [1, 0, 0, 0], [True, False, False, False], True)
    assert (found.calibration_error, found.surer_half, found.unlike) == (35, 50, 25)
    assert [(level.answered, level.accuracy) for level in found.levels] == [(50, 50), (100, 25)]


@given(
    st.lists(st.tuples(st.floats(0, 1), st.booleans()), min_size=10, max_size=40),
    st.lists(st.floats(0.001, 1), min_size=1),
)
def test_probabilities_keep_their_order_and_add_up_to_one_at_most(validation, weights):
    ranked = {str(n): weight / sum(weights) for n, weight in enumerate(sorted(weights, reverse=True))}
    found = list(Confidence.fitted(*zip(*validation, strict=True)).of_all(ranked).values())
    assert found == sorted(found, reverse=True) and found[-1] >= 0 and sum(found) <= 1 + 1e-9


def test_a_summary_knows_its_kind_and_holds_no_owners_vector():
    rng = torch.Generator().manual_seed(0)
    basis, centre = torch.randn(4, 64, generator=rng), 2 * torch.randn(64, generator=rng)
    own = centre + torch.randn(600, 4, generator=rng) @ basis + 0.2 * torch.randn(600, 64, generator=rng)
    odd = torch.randn(64, generator=rng)  # one patient's three images
    familiar = Familiar.of(torch.cat([own[:200], odd.expand(3, -1)]), [*range(200), *["odd"] * 3])
    assert np.mean(familiar.are_strange(own[200:])) < 0.05
    assert all(familiar.are_strange(torch.randn(50, 64, generator=rng)))
    assert familiar.are_strange(odd[None]) == [True]  # it would be rebuilt without loss, were it in the summary
    assert Familiar.of(own, [n % 9 for n in range(600)]) is None


def test_it_cannot_say_of_a_strange_image_or_question_and_still_guesses(cli, finished_run, answerer, scenes, tmp_path):
    model, noise = finished_run / "clients/site-c", tmp_path / "noise.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8)).resize((96, 96)).save(noise)
    assert "the image is unlike" in answerer.answer(noise, QUESTION).unsure
    assert "the question is unlike" in answerer.answer(scenes[0], "Who won the world cup?").unsure
    own = [result for (result,) in answerer.answer_all(scenes[:24], [QUESTION])]
    assert all((result.unsure is None) == (result.confidence >= 0.5) and "unlike" not in str(result) for result in own)

    guess, printed = answerer.ask(noise, QUESTION), cli("ask", model, noise, QUESTION).out
    assert printed.startswith("I cannot say: the image is unlike") and f". My guess: {guess} (" in printed
    (row,) = cli("caption", finished_run / "clients/site-a", noise, "--json").json
    assert "the image is unlike" in row["unsure"] and row["caption"]


def test_the_accuracy_that_a_site_needs_sets_the_threshold(cli, finished_run, scenes, tmp_path):
    model = shutil.copytree(finished_run / "clients/site-c", tmp_path / "model")
    assert "no threshold reaches an accuracy of 99%" in cli("ask", model, scenes[0], QUESTION, "--accuracy", 99).error
    assert "like 85" in cli("ask", model, scenes[0], QUESTION, "--accuracy", 0.85).error
    # As if it had a larger validation split, on which the surer half was right.
    sure = sorted(result.confidence for (result,) in fedaim.load_model(model).answer_all(scenes[:8], [QUESTION]))
    levels = [
        {"confidence": sure[4], "answered": 50, "accuracy": 95},
        {"confidence": 0, "answered": 100, "accuracy": 50},
    ]
    for file in (model / "calibration.json", model / "export.json"):
        stored = json.loads(file.read_text())
        stored["confidence"]["vqa"] |= {"samples": 200, "levels": levels}
        file.write_text(json.dumps(stored))
    for accuracy, declined in ((85, 4), (40, 0)):
        results = fedaim.load_model(model, accuracy=accuracy).answer_all(scenes[:8], [QUESTION])
        assert (
            sum(result.unsure == "the model is too unsure for an accuracy of 85%" for (result,) in results) == declined
        )
    assert cli("export", model, "--out", tmp_path / "out", "--accuracy", 85).code == 0
    assert "For an accuracy of 85%" in cli("ask", tmp_path / "out", scenes[0], QUESTION).err


def test_the_report_plots_what_the_test_split_shows(finished_run, answerer, federation):
    found = json.loads((finished_run / "metrics.json").read_text())["clients"]["site-c"]
    rows = [line.split(",") for line in (federation.parent / "site-c/questions_test.csv").read_text().splitlines()[1:]]
    stated = [answerer.answer(federation.parent / "site-c/images" / name, text).confidence for name, text, _ in rows]
    bins = found["reliability"]["bins"]
    assert sum(one["samples"] * one["stated"] for one in bins) == pytest.approx(100 * sum(stated), abs=0.1)
    assert found["reliability"]["levels"][-1]["accuracy"] == pytest.approx(found["test"]["accuracy"], abs=0.01)
    page = (finished_run / "report.html").read_text()
    assert "by the share of questions answered" in page and "Real accuracy, by stated confidence" in page


def test_similar_cases_come_from_the_sites_training_data(cli, finished_run, federation, scenes):
    asked = "ask", finished_run / "clients/site-c"
    for file in (federation, federation.parent / "site-c/site.toml"):
        first, *others = cli(*asked, scenes[5], QUESTION, "--similar", file, "--json").json["similar"]
        assert (first["image"], first["likeness"], len(others)) == (scenes[5].name, pytest.approx(1, abs=1e-3), 2)
        lines = (federation.parent / "site-c/questions_train.csv").read_text().splitlines()
        assert set(first["texts"]) == {" ".join(line.split(",")[1:]) for line in lines if scenes[5].name in line}
    of_test = cli(*asked, scenes[-1], QUESTION, "--similar", federation)
    assert of_test.err.count("Like scene_") == 3 and scenes[-1].name not in of_test.err


def test_a_concept_is_named_only_if_the_answer_leans_on_it(finished_run, scenes):
    model = fedaim.load_model(finished_run / "clients/site-c")
    network, text = model._model, "red"
    with torch.no_grad():  # it notices red and blue, red more than usual, and leans on that
        scores = torch.zeros(len(network.spec.concepts)).index_fill(0, network.concepts_of([text, "blue"]), 9)
        network.shared.detector.register_forward_hook(lambda _, __, found: (scores - 1).expand_as(found))
        network.usual_scores.zero_()[network.concepts_of(["blue"])] = 1
        network.map_weight.zero_()
        network.evidence_gate.bias.fill_(8)
    result = model.answer(scenes[0], QUESTION)
    assert (result.text, result.concepts) == (text, [text])


def test_a_stored_model_says_that_it_is_not_calibrated(cli, scenes):
    model = STORED / "a137ab0/finished/clients/d"
    assert "not calibrated" in cli("ask", model, scenes[0], QUESTION).err
    row = cli("ask", model, scenes[0], QUESTION, "--json").json
    assert (row["calibrated"], row["unsure"]) == (False, None)
    assert "is not calibrated" in cli("ask", model, scenes[0], QUESTION, "--accuracy", 85).error


def test_a_damaged_or_foreign_calibration_is_refused(cli, finished_run, scenes, tmp_path):
    model = shutil.copytree(finished_run / "clients/site-c", tmp_path / "model")
    stored = json.loads((model / "calibration.json").read_text())
    stored["images"]["summary"] = stored["images"]["summary"][:-8]
    (model / "calibration.json").write_text(json.dumps(stored))
    assert "calibration.json: is damaged" in cli("ask", model, scenes[0], QUESTION).error
    shutil.copy(finished_run / "clients/site-a/calibration.json", model)
    assert "belongs to other weights" in cli("ask", model, scenes[0], QUESTION).error
