import json
import shutil

import pytest

from fedaim.eval import java
from fedaim.eval.captions import score_captions
from fedaim.eval.vqa import accuracy, score_answers
from tests.support import SHARED, needs_real_data

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="Java is not installed")
REFERENCES = [["a dog runs on the grass"], ["two cats sleep on a sofa"], ["a red bus in the street"]]
NO_METEOR = ["BLEU-1", "ROUGE-L", "CIDEr"]


@needs_java
@needs_real_data
def test_the_toolkits_example_captions(cli):
    references, results = (SHARED / f"data/scoring/caption_{name}.json" for name in ("references", "results"))
    expected = {"BLEU-1": 57.94, "BLEU-2": 40.4391, "BLEU-3": 27.8536, "BLEU-4": 19.0829}
    expected |= {"METEOR": 19.5255, "ROUGE-L": 39.6253, "CIDEr": 59.9791}
    scores = cli("score", "captions", "--references", references, "--results", results, "--json").json
    assert scores == pytest.approx(expected, abs=1e-4)


@needs_real_data
def test_the_official_vqa_accuracy(cli):
    references, results = (SHARED / f"data/scoring/vqa_{name}.json" for name in ("annotations", "results"))
    scores = cli("score", "vqa", "--references", references, "--results", results, "--json").json
    assert scores == pytest.approx(
        {"accuracy": 82.39, "yes/no": 95.1942, "number": 69.1057, "other": 74.5591}, abs=1e-4
    )


@pytest.mark.parametrize(
    ("references", "prediction", "expected"),
    [
        *((["dog"] * n + ["cat"] * (10 - n), "dog", value) for n, value in enumerate([0, 0.3, 0.6, 0.9, 1])),
        (["2"] * 9 + ["3"], "Two.", 1),
        (["2"] * 10, "two", 0),
        (["don't know"] * 9 + ["x"], "the dont know", 1),
        (["1,000"] * 9 + ["x"], "1000", 1),
        (["Yes"], "yes", 1),
        (["a"], "", 0),
        (["007"], "7", 0),
    ],
)
def test_vqa_accuracy(references, prediction, expected):
    assert accuracy(references, prediction) == pytest.approx(expected)


def test_answer_types_are_inferred_when_the_file_has_none():
    scores = score_answers([["yes"], ["no"], ["two"], ["red"]], ["yes", "yes", "2", "blue"], [""] * 4)
    assert scores.values == {"accuracy": 50, "yes/no": 50, "number": 100, "other": 0}


@needs_java
def test_separators_in_captions_do_not_shift_or_hang_java():
    references = [[text.replace(" on ", "\n||| on\r")] for (text,) in REFERENCES] + [["..."], ["<a x"], ["y> z"]]
    predictions = [text.replace(" ", "\u2028|||\x0b", 1) for (text,) in REFERENCES] + ["", "<a x", "y> z"]
    scores = score_captions(references, predictions)
    assert scores.notes == [] and scores.each[:4] == pytest.approx([1000, 1000, 1000, 0])
    assert scores.values["METEOR"] == pytest.approx(100)


def test_empty_predictions_score_zero():
    assert score_captions(REFERENCES, [""] * 3, NO_METEOR).values == pytest.approx(
        dict.fromkeys(NO_METEOR, 0), abs=1e-6
    )


def test_scripts_without_spaces_are_scored_by_character():
    scores = score_captions([["一只狗在跑"], ["两辆红色汽车"]], ["一只狗在睡", "两辆红色汽车"], ["BLEU-1"])
    assert scores.values["BLEU-1"] == pytest.approx(100 * 10 / 11)


def test_without_java_the_rest_is_scored_and_the_gap_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    scores = score_captions(REFERENCES, [text.upper() + "." for (text,) in REFERENCES])
    assert scores.values["CIDEr"] == pytest.approx(1000) and "METEOR" not in scores.values
    assert "not exactly comparable" in scores.notes[0] and "METEOR is missing" in scores.notes[1]


@pytest.mark.parametrize(("script", "cause"), [("echo 'no heap' >&2", "no heap"), ("exec /bin/sleep 60", "no answer")])
def test_a_java_that_fails_or_hangs_is_reported(monkeypatch, tmp_path, script, cause):
    (tmp_path / "java").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(java, "START_SECONDS", 1)
    scores = score_captions(REFERENCES, ["a dog"] * 3)
    assert "CIDEr" in scores.values and [cause in note for note in scores.notes] == [True, True]


@pytest.fixture
def score(cli, tmp_path):
    def score(results, *flags, kind="captions"):
        rows = "a.jpg,a dog runs,What?,dog\nb.jpg,a cat sleeps,What?,cat\nb.jpg,a cat naps,Where?,bed\n"
        (tmp_path / "references.csv").write_text("image,caption,question,answer\n" + rows)
        (tmp_path / "results.json").write_text(json.dumps(results))
        files = "--references", tmp_path / "references.csv", "--results", tmp_path / "results.json"
        return cli("score", kind, *files, "--json", *flags)

    return score


def test_results_that_do_not_fit_are_named(score):
    dog = {"image_id": "a.jpg", "caption": "a dog runs"}
    assert "item 2: is a second prediction for 'a.jpg'" in score([dog, dog]).error
    assert "item 1: 'z.jpg' is not in the references" in score([{**dog, "image_id": "z.jpg"}]).error
    assert "holds no predictions" in score([]).error
    assert "needs two images" in score([dog], "--metrics", "cider").error
    assert "Did you mean 'ROUGE-L'" in score([dog], "--metrics", "rouge").error
    assert "several questions" in score([{"image": "b.jpg", "answer": "cat"}], kind="vqa").error
    partial = score([dog], "--metrics", "bleu-1")
    assert partial.json == {"BLEU-1": pytest.approx(100)} and "Only the 1 of 2" in partial.err


def test_answers_are_matched_by_position_image_or_question(score):
    results = [
        {"image": "a.jpg", "answer": "dog"},
        {"question_id": "1", "answer": ""},
        {"image": "b.jpg", "question": "Where?", "answer": "bed"},
    ]
    assert score(results, kind="vqa").json["accuracy"] == pytest.approx(200 / 3)
