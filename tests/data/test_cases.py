"""Small made-up files, each shaped like one that people really have. Each stands for a kind."""

import json
import shutil
from pathlib import Path

import pytest

from fedaim.data.dataset import load_dataset
from fedaim.settings.base import SPLITS
from fedaim.settings.file import load_federation

CASES = Path(__file__).with_name("cases")
THINGS = {"kettle": "red", "ladder": "green", "bucket": "blue"}
COLOUR = "What colour is it?"
CAPTIONS = {(colour, "", (f"a {colour} {thing} on a shelf",)) for thing, colour in THINGS.items()}
ANSWERS = {(colour, COLOUR, (colour,)) for colour in THINGS.values()}
NO_DOWNLOAD = "--set", "features.backbone=pixels"


def load(case, **settings):
    file = case if isinstance(case, Path) else CASES / case / "federation.toml"
    return load_dataset(load_federation(file, {f"clients.a.{k}": v for k, v in settings.items()}).clients[0])


def samples(dataset):
    return [sample for split in SPLITS for sample in dataset.splits[split]]


def contents(dataset):
    """Each sample's text, beside the colour of the image that it really leads to."""

    def colour(sample):
        pixel = dataset.open_frames(sample.image)[0].getpixel((0, 0))
        return ("red", "green", "blue")[pixel.index(max(pixel))]

    found = [(colour(sample), sample.question, sample.references) for sample in samples(dataset)]
    assert len(found) == len(set(found))
    return set(found)


def sizes(dataset):
    return [len(dataset.images(split)) for split in SPLITS]


def skipped(dataset):
    return {skip.item: skip.reason for skip in dataset.skipped}


@pytest.fixture
def score(cli):
    def score(case, kind, references, results, *options):
        files = "--references", CASES / case / references, "--results", CASES / case / results
        return cli("score", kind, *files, *options, "--json")

    return score


@pytest.fixture
def init(cli, tmp_path):
    def init(case):
        outcome = cli("init", CASES / case, "--out", tmp_path / "f.toml")
        assert outcome.code == 0, outcome.err
        return outcome, load_federation(tmp_path / "f.toml").clients[0]

    return init


@pytest.mark.parametrize(
    ("case", "settings", "expected"),
    [
        ("r1-conversations", {}, ANSWERS | {(colour, "What is it?", (thing,)) for thing, colour in THINGS.items()}),
        ("r2-messages", {}, ANSWERS),
        ("r3-no-header", {}, ANSWERS),
        ("r3-no-header", {"annotations": "captions.txt", "task": "captioning"}, CAPTIONS),
        ("r6-keyed-by-id", {}, ANSWERS),
        ("r8-compressed", {}, ANSWERS),
        ("r8-compressed", {"annotations": "questions.csv.zip"}, ANSWERS),
        ("r9-parquet-bytes", {}, ANSWERS),
        ("r9-parquet-bytes", {"annotations": "data/with-paths.parquet"}, ANSWERS),
        ("r10-webdataset", {}, CAPTIONS),
        ("r11-label-studio", {}, CAPTIONS),
        ("r11-label-studio", {"annotations": "export-min.json"}, CAPTIONS),
        ("r14-val-only", {"columns": {"split": ""}}, {(c, COLOUR, (c, c)) for c in THINGS.values()}),
        ("r15-nested-caption", {}, CAPTIONS),
        ("r17-dot-caption", {}, CAPTIONS),
        ("s12-choices", {}, ANSWERS),
    ],
)
def test_each_text_is_on_its_own_image(case, settings, expected):
    dataset = load(case, **settings)
    assert contents(dataset) == expected and sizes(dataset) == [1, 1, 1] and not dataset.skipped


def test_init_keeps_like_names_in_two_folders_apart(init):
    _, client = init("s0-init-one-folder")
    found = {sample.image: sample.references for sample in samples(load_dataset(client))}
    assert client.images == CASES / "s0-init-one-folder" and len(found) == 9
    assert all(texts == (f"a {image[:6]} number {image[8]}",) for image, texts in found.items())


def test_images_that_share_a_name_are_split_by_their_folders():
    dataset = load("s1-same-file-name")
    assert sizes(dataset) == [24, 5, 1] and "30 images share their file names" in dataset.notes[0]


def test_both_vqa_rules(score):
    files = "s2-unanimous-case", "vqa", "references.json", "results.json"
    official = score(*files)
    assert official.json["accuracy"] == 0 and "3 of 3 predictions" in official.err and "100.00" in official.err
    assert score(*files, "--rule", "evalai").json["accuracy"] == 100


def test_init_trains_on_the_training_file_and_says_so(init):
    outcome, client = init("s3-init-trainset")
    assert [path.name for path in (*client.train, *client.test, *client.annotations)] == [
        "trainset.json",
        "testset.json",
    ]
    assert f"train: {client.train[0]}" in outcome.out and f"test: {client.test[0]}" in outcome.out
    dataset = load_dataset(client)
    assert dataset.images("test") == ["b1.png", "b2.png", "b3.png"] and sum(sizes(dataset)[:2]) == 6


def test_flagged_captions_are_left_out_and_counted():
    dataset = load("s6-rejected-captions")
    assert (
        contents(dataset) == CAPTIONS and list(skipped(dataset).values()) == ["is flagged as rejected or precanned"] * 6
    )


def test_init_does_not_take_questions_for_captions(init):
    outcome, client = init("s7-init-questions-as-captions")
    assert client.task == "vqa" and "has questions but no answers" in outcome.err


def test_an_unreadable_heic_file_is_named(cli, finished_run):
    dataset = load("s8-heic")
    assert contents(dataset) == CAPTIONS and list(skipped(dataset)) == ["broom.HEIC"]
    outcome = cli("caption", finished_run / "clients/site-a", CASES / "s8-heic/images", "--json")
    assert len(outcome.json) == 3 and "broom.HEIC" in outcome.err and "broom.txt" in outcome.err


def test_a_json_string_that_looks_like_a_list_is_one_answer(score):
    assert score("s10-list-answer", "vqa", "references.json", "half.json").json["accuracy"] == 0
    assert score("s10-list-answer", "vqa", "references.json", "whole.json").json["accuracy"] == 100


def test_unanswerable_questions_are_a_type_of_their_own(score):
    scores = score("s11-unanswerable-type", "vqa", "references.json", "results.json").json
    assert scores == pytest.approx({"accuracy": 200 / 3, "other": 0, "unanswerable": 100})


def test_choices_are_no_references(score):
    files = "s12-choices", "vqa", "questions.csv", "results.csv"
    outcome = score(*files)
    assert outcome.json["accuracy"] == 0 and "as choices" in outcome.err
    assert {s.references for s in samples(load("s12-choices", columns={"answer": "answer_*"}))} == {(*THINGS.values(),)}


def test_damaged_exif_still_turns_the_photograph(cli, finished_run):
    dataset = load("c1-exif")
    assert len(samples(dataset)) == 4 and not dataset.skipped and dataset.open_frames("phone.jpg")[0].size == (8, 16)
    assert len(cli("caption", finished_run / "clients/site-a", CASES / "c1-exif/images/phone.jpg", "--json").json) == 1


def test_quotes_in_a_file_that_quotes_nothing():
    assert ("red", "What sign is shown?", ('"double ring" sign',)) in contents(load("r4-pipe-quote"))


def test_top_level_keys_give_the_splits():
    dataset = load("r5-split-keys")
    assert [dataset.images(split) for split in SPLITS] == [[f"{thing}/0.png | {thing}/1.png"] for thing in THINGS]
    assert [s.references for s in samples(dataset)] == [(f"a {c} {thing} on a shelf",) for thing, c in THINGS.items()]
    assert not dataset.skipped


def test_keys_are_ids():
    assert {sample.id for sample in samples(load("r6-keyed-by-id"))} == {"0017", "0117", "0217"}


@pytest.mark.parametrize(
    ("case", "references", "results"),
    [
        ("r6-keyed-by-id", "refs.json", "hyps.json"),
        ("r12-results-by-coco-id", "references.json", "by-id.json"),
        ("r12-results-by-coco-id", "references.json", "by-name.json"),
    ],
)
def test_results_find_their_captions(score, monkeypatch, case, references, results):
    monkeypatch.setenv("PATH", "")  # no Java
    assert score(case, "captions", references, results, "--metrics", "BLEU-1").json == pytest.approx({"BLEU-1": 100})


@pytest.mark.parametrize(
    "arguments",
    [
        ("results.csv", "--column", "answer=pred_answer"),
        ("results.csv", "--results-column", "answer=pred_answer"),
        ("results.csv",),
        ("results.jsonl",),
    ],
)
def test_results_have_columns_of_their_own(score, arguments):
    assert score("r13-results-column", "vqa", "references.csv", *arguments).json["accuracy"] == 100


def test_validation_rows_are_not_trained_on_unasked(cli):
    error = cli("data", "check", CASES / "r14-val-only/federation.toml").error
    assert "its split column marks every row as val" in error and 'split = ""' in error


def test_a_png_with_much_metadata():
    dataset = load("r19-png-big-text")
    assert sizes(dataset) == [2, 1, 1] and not dataset.skipped


def test_another_image_takes_the_place_of_a_broken_test_image(cli):
    found = cli("data", "check", CASES / "r20-broken-test-image/federation.toml", *NO_DOWNLOAD, "--json").json
    assert [split["images"] for split in found["clients"]["a"]["splits"].values()] == [1, 1, 1]
    assert found["clients"]["a"]["skipped"] == [{"item": "edited.png", "reason": "is empty"}]


def test_one_bad_image_stops_no_command(cli, finished_run, tmp_path):
    folder, captioner = CASES / "r21-caption-folder", finished_run / "clients/site-a"
    for outcome in (
        cli("caption", captioner, folder, "--json"),
        cli("ask", finished_run / "clients/site-c", folder, COLOUR, "--json"),
    ):
        assert [Path(row["image"]).name for row in outcome.json] == ["ok.jpg", "rot.jpg"] and "cut.jpg" in outcome.err
    assert "cut.jpg: cannot be read" in cli("caption", captioner, folder / "cut.jpg").error
    (tmp_path / "q.csv").write_text(
        "image,question,answer\n" + "".join(f"{n}.jpg,Q?,no\n" for n in ("cut", "ok", "rot"))
    )
    data = "--images", shutil.copytree(folder, tmp_path / "images"), "--test", tmp_path / "q.csv", "--out", tmp_path
    outcome = cli("evaluate", finished_run / "clients/site-c", *data)
    assert "cut.jpg" in outcome.err and len(json.loads((tmp_path / "predictions.json").read_text())) == 2
