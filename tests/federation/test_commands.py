import json
import shutil
from html.parser import HTMLParser

import pytest
from PIL import Image

import fedaim
from tests.support import TINY, as_flags


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["none", "mamba-nd"])
def test_the_demo_learns_from_pixels(cli, tmp_path, encoder):
    flags = as_flags(
        {
            "meteor": False,
            "rounds": 5,
            "model.encoder": encoder,
            "model.encoder_depth": 2,
            "model.encoder_order": "W+H-",
        }
    )
    shown = cli("demo", "--out", tmp_path, *flags)
    clients = json.loads((tmp_path / "metrics.json").read_text())["clients"]
    assert clients["captioner"]["test"]["CIDEr"] > 100 and clients["answerer"]["test"]["accuracy"] > 60
    assert str(tmp_path / "report.html") in shown.out

    files = "--images", tmp_path / "answerer/images", "--test", tmp_path / "answerer/questions_test.csv"
    blind = cli(
        "evaluate", tmp_path / "clients/answerer", *files, "--out", tmp_path / "e", "--shuffle-images", "--json"
    )
    assert blind.json["accuracy"] < clients["answerer"]["test"]["accuracy"] - 15


@pytest.mark.parametrize(
    ("site", "kind", "test"), [("a", "captions", "captions_test.json"), ("c", "vqa", "questions_test.csv")]
)
def test_a_moved_model_evaluates_to_the_runs_scores(cli, federation, finished_run, tmp_path, site, kind, test):
    model, data = (
        shutil.copytree(finished_run / f"clients/site-{site}", tmp_path / "m"),
        federation.parent / f"site-{site}",
    )
    expected = json.loads((finished_run / "metrics.json").read_text())["clients"][f"site-{site}"]["test"]
    scores = cli(
        "evaluate", model, "--images", data / "images", "--test", data / test, "--out", tmp_path, "--json"
    ).json
    assert {metric: scores[metric] for metric in expected} == expected
    files = "--references", data / test, "--results", tmp_path / "predictions.json"
    assert cli("score", kind, *files, "--metrics", ",".join(expected), "--json").json == expected


def test_a_test_set_without_references_gets_a_submission_file(cli, federation, finished_run, tmp_path):
    questions = [{"question_id": 90, "image_id": 28, "question": "Is anything red?"}]
    (tmp_path / "blind.json").write_text(json.dumps({"questions": questions}))
    files = "--images", federation.parent / "site-c/images", "--test", tmp_path / "blind.json"
    assert cli("evaluate", finished_run / "clients/site-c", *files, "--out", tmp_path, "--json").json == {}
    (row,) = json.loads((tmp_path / "predictions.json").read_text())
    assert list(row) == ["question_id", "answer"] and row["question_id"] == 90


def test_caption_and_ask_agree_with_the_saved_predictions(cli, federation, finished_run):
    captioner, answerer = finished_run / "clients/site-a", finished_run / "clients/site-c"
    saved = [row["caption"] for row in json.loads((captioner / "predictions.json").read_text())]
    rows = cli("caption", captioner, federation.parent / "site-a/images", "--json").json
    assert len(rows) == 30 and [row["caption"] for row in rows[-3:]] == saved
    assert fedaim.load_model(captioner).caption(Image.open(rows[-1]["image"]).convert("RGBA")) == saved[-1]

    name, question, _ = (federation.parent / "site-c/questions_test.csv").read_text().splitlines()[1].split(",")
    image, first = (
        federation.parent / "site-c/images" / name,
        json.loads((answerer / "predictions.json").read_text())[0],
    )
    assert cli("ask", answerer, image, question).out.split("My guess: ")[-1].startswith(first["answer"] + " (")
    assert "Use ask" in cli("caption", answerer, image).error
    assert "clients/site-a" in cli("caption", finished_run, image).error
    assert "is not a JPEG" in cli("ask", answerer, federation, question).error


def test_ask_takes_folders_and_several_questions_and_gives_probabilities(cli, federation, finished_run):
    model, folder = finished_run / "clients/site-c", federation.parent / "site-c/images"
    questions = ["How many shapes are there?", "Is anything red?"]
    rows = cli("ask", model, folder, *questions, "--top", 999, "--json").json
    assert [row["question"] for row in rows] == questions * 30
    for row in rows:
        chances = [answer["probability"] for answer in row["top"]]
        assert chances == sorted(chances, reverse=True) and 0.9 < sum(chances) < 1 + 1e-6
    single = cli("ask", model, rows[11]["image"], questions[1], "--json").json
    assert single["top"] == [
        {**top, "probability": pytest.approx(top["probability"], abs=1e-2)} for top in rows[11]["top"][:3]
    ]
    by_image = fedaim.load_model(model).ask_all([rows[0]["image"], rows[11]["image"]], questions, top=1)
    assert list(by_image[1][1]) == [single["answer"]]
    assert "in quotes" in cli("ask", model, folder, "Is", "anything", "red?").error


def test_pictures_of_where_the_model_looked_overwrite_nothing(cli, federation, finished_run, tmp_path):
    images = [federation.parent / f"site-{site}/images/scene_0001.png" for site in "ab"]
    rows = cli("caption", finished_run / "clients/site-a", *images, "--look", tmp_path, "--json").json
    rows.append(cli("ask", finished_run / "clients/site-c", images[0], "Is it red?", "--look", tmp_path, "--json").json)
    assert sorted(row["look"] for row in rows) == sorted(map(str, tmp_path.iterdir())) and len(rows) == 3
    assert Image.open(rows[0]["look"]).size == Image.open(images[0]).size


def test_a_damaged_or_newer_model_is_named(cli, federation, finished_run, tmp_path):
    model, image = shutil.copytree(finished_run / "clients/site-a", tmp_path / "m"), federation.parent / "site-a/images"
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-9])
    assert "model.safetensors: is damaged" in cli("caption", model, image).error
    (model / "model.json").write_text('{"format": 99}')
    assert "has format 99" in cli("caption", model, image).error


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("clients.site-c.val=nowhere.csv", "nowhere.csv: cannot be read"),
        ("clients.site-b.images=nowhere", "nowhere: is not a folder"),
        ("clients.site-a.train=site-c/questions_train.csv", "no header like 'image,caption'"),
        ("features.concepts=nowhere.txt", "nowhere.txt: cannot be read"),
        ("topology=vfl", "no training image is common"),
    ],
)
def test_bad_input_stops_a_run_before_it_writes_anything(cli, federation, tmp_path, override, message):
    assert message in cli("run", federation, "--out", tmp_path / "run", "--set", override).error
    assert not (tmp_path / "run").exists()


def test_vfl_says_how_much_is_shared_and_a_clash_is_reported(cli, federation, tmp_path):
    overrides = {"topology": "vfl", "clients.site-c.images": "site-a/images", "rounds": 1}
    overrides |= {"clients.site-c.test": "site-c/questions_train.csv"}
    shown = cli("run", federation, "--out", tmp_path, *as_flags({**TINY, **overrides}))
    assert "24 of site-c's 24 train images (100%) are among site-a's training images" in shown.err
    warning = "24 of site-c's 24 test images (100%) are among site-a's training images"
    assert f"{warning}, such as scene_0000.png" in shown.err
    assert f"{warning}. " in json.loads((tmp_path / "metrics.json").read_text())["warnings"][0]


def test_the_report_stands_alone_and_users_text_stays_text(federation, tmp_path):
    attack = '"><script src=x>&amp;'
    folder = shutil.copytree(federation.parent, tmp_path / "data")
    (folder / "site-a/images/scene_0027.png").rename(folder / f"site-a/images/{attack}.png")
    rows = [{"image": f"{name}.png", "caption": attack} for name in (attack, "scene_0028", f"gone{attack}")]
    (folder / "site-a/captions_test.json").write_text(json.dumps(rows))
    fedaim.run(folder / federation.name, tmp_path / "run", overrides={**TINY, "rounds": 1})

    parser, tags, text = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, keys: tags.append((tag, dict(keys))), text.append
    parser.feed((tmp_path / "run/report.html").read_text())
    images = [keys for tag, keys in tags if tag == "img"]
    assert not {tag for tag, _ in tags} & {"script", "link", "a"}
    assert len(images) == 8 and all(keys["src"].startswith("data:image/jpeg") for keys in images)
    assert images[0]["alt"] == f"{attack}.png" and text.count(attack) == 2
