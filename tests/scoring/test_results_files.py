"""Files of predictions that hold the truth too, or nothing that names a sample."""

import json

import pytest

THINGS = {"kettle": "red", "ladder": "green", "bucket": "blue"}


@pytest.fixture
def score(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # no Java
    rows = "".join(f"{thing}.png,Which {thing}?,{colour},a {colour} {thing},CT\n" for thing, colour in THINGS.items())
    (tmp_path / "references.csv").write_text("image,question,answer,caption,modality\n" + rows)

    def score(results, *flags, kind="vqa"):
        (tmp_path / "results").write_text(results if isinstance(results, str) else json.dumps(results))
        files = "--references", tmp_path / "references.csv", "--results", tmp_path / "results"
        return cli("score", kind, *files, "--json", "--metrics", "accuracy" if kind == "vqa" else "BLEU-1", *flags)

    return score


@pytest.mark.parametrize("truth", ["answer", "label", "output"])
@pytest.mark.parametrize("column", ["model_response", "text", "Antwort", "llava-1.5"])
def test_a_copy_of_the_truth_is_not_scored(score, truth, column):
    rows = [{"question_id": i, "model_id": "m", truth: c, column: "purple"} for i, c in enumerate(THINGS.values())]
    error = score(rows).error
    assert f"'{column}'" in error and "--results-column" in error
    assert score(rows, "--results-column", f"answer={column}").json == {"accuracy": 0}
    assert score(rows, "--results-column", f"answer={truth}").json == {"accuracy": 100}


def test_nor_is_it_among_captions_or_without_ids(score):
    rows = [{"image": f"{t}.png", "caption": f"a {c} {t}", "generated_report": ["none"]} for t, c in THINGS.items()]
    assert "'generated_report'" in score(rows, kind="captions").error
    assert "'predict'" in score("label,predict\nred,x\ngreen,x\nblue,x\n").error


@pytest.mark.parametrize("more", [{"model": "m", "latency_ms": 3, "prompt": "Say"}, {"modality": "CT"}])
def test_predictions_that_are_all_right_are_scored(score, more):
    rows = [{"question_id": i, "answer": colour, **more} for i, colour in enumerate(THINGS.values())]
    assert score(rows).json == {"accuracy": 100}


@pytest.mark.parametrize(
    "results",
    [
        ["red", "green", "purple"],
        {"predictions": ["red", "green", 3]},
        [{"answer": "red"}, {"answer": "green"}, {"answer": "purple"}],
        "red\r\ngreen\r\npurple, I think\r\n",
        "red\n\nblue\n",
        'prediction\nred\ngreen\n"purple,pink"\n',
        "model_response\nred\ngreen\npurple",
        ",question,prediction\n0,Which kettle?,red\n1,Which ladder?,green\n2,Which bucket?,purple\n",
    ],
)
def test_predictions_without_ids_are_paired_by_order(score, results):
    outcome = score(results)
    assert outcome.json == pytest.approx({"accuracy": 200 / 3}) and "paired by order" in outcome.err


def test_captions_on_lines_of_their_own_are_too(score):
    outcome = score("a red kettle\na green ladder\nthe blue bucket\n", kind="captions")
    assert outcome.json == pytest.approx({"BLEU-1": 800 / 9}) and "has no header" not in outcome.err


@pytest.mark.parametrize(
    ("results", "message"),
    [
        (["red", "green"], "has 2 predictions and the references have 3"),
        ("uid,prediction,p\nladder,green,1\nkettle,red,1\nbucket,blue,1\n", "column 'uid' shows that its order"),
        ([{"question": f"Which {thing}?", "answer": "red"} for thing in sorted(THINGS)], "'question' shows"),
        ("7\tred\n8\tgreen\n9\tblue\n", "7 is not in the references"),
    ],
)
def test_an_order_that_cannot_be_right_is_refused(score, results, message):
    assert message in score(results).error
