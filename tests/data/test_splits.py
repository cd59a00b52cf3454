import json
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedaim
from fedaim import FedaimError
from fedaim.data.history import History
from fedaim.data.split_names import split_in_file_name
from fedaim.settings.base import SPLITS
from tests.data.sites import all_samples, load_site, number_of, png, write_files
from tests.support import TINY


@pytest.fixture
def site(tmp_path):
    write_files(tmp_path / "images", {f"{n}.png": png(n) for n in range(60)})
    return tmp_path


def table(numbers, **columns):
    rows = ([f"{n}.png", f"n{n}", *(str(cell(n)) for cell in columns.values())] for n in numbers)
    return "\n".join(map(",".join, [["image", "caption", *columns], *rows]))


def numbers(dataset):
    return [{number_of(dataset, sample) for sample in dataset.splits[split]} for split in SPLITS]


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("train", "trainset.json TrainingData.csv captions_train2014.json train_val.csv train-00000-of-00002.parquet"),
        ("val", "valset.json Flickr_8k.devImages.txt radiologyValidation.csv mimic_validate.csv minival.json"),
        ("test", "testset.json image_info_test-dev2015.json VQA_RAD Test Set.xlsx testA.json test_val.csv"),
        ("", "latest.json contest.csv pretrain.json values.csv interval.csv train_test_split.csv device.csv"),
    ],
)
def test_splits_in_file_names(split, names):
    assert {split_in_file_name(name) for name in names.replace("RAD Test Set", "RAD-Test-Set").split()} == {split}


@pytest.mark.parametrize("header", ["Split", "set", "subset", "data_split", "Partition"])
def test_splits_in_a_column(site, header):
    names = ["training_set", "Validate", "test2015"]
    write_files(site, {"all.csv": table(range(9), **{header: lambda n: names[n % 3]})})
    assert numbers(load_site(site, annotations="all.csv")) == [{0, 3, 6}, {1, 4, 7}, {2, 5, 8}]


def test_a_column_that_only_might_hold_splits(site):
    write_files(
        site,
        {
            "a.csv": table(range(9), subset=lambda n: "chest"),
            "b.csv": table(range(9), set=lambda n: ["train", "unseen"][n % 2]),
        },
    )
    assert all_samples(load_site(site, annotations="a.csv"))[0].columns == {"subset": "chest"}
    with pytest.raises(FedaimError, match="line 3: one column holds the split 'train', and 'unseen'"):
        load_site(site, annotations="b.csv")


def test_listed_files_give_their_splits_unless_they_are_given_for_training(site):
    write_files(site, {"train.csv": table(range(6)), "dev.csv": table([6, 7]), "testset.csv": table([8])})
    assert numbers(load_site(site, annotations=["train.csv", "dev.csv", "testset.csv"])) == [set(range(6)), {6, 7}, {8}]
    assert {6, 7} & numbers(load_site(site, train=["train.csv", "dev.csv"], test="testset.csv"))[0]
    write_files(site, {"testset.csv": table(range(9))})
    assert "calls itself test data, and is trained on" in load_site(site, annotations="testset.csv").notes[0]


def test_rows_marked_test_are_not_trained_on_beside_another_test_file(site):
    write_files(site, {"a.csv": table(range(9), split=lambda n: "test" if n < 2 else "train"), "b.csv": table([9])})
    dataset = load_site(site, train="a.csv", test="b.csv")
    assert not {0, 1} & set.union(*numbers(dataset)) and [skip.item for skip in dataset.skipped] == ["0.png", "1.png"]


def test_a_column_that_was_named_must_exist(site):
    write_files(site, {"a.csv": table(range(9), part=lambda n: "test")})
    with pytest.raises(FedaimError, match="has no column 'prat' to read the split from"):
        load_site(site, annotations="a.csv", columns={"split": "prat"})


@settings(max_examples=20)
@given(st.lists(st.integers(0, 19), min_size=40, max_size=40), st.sampled_from(["hash", "column", "files"]))
def test_no_group_is_ever_in_two_splits(site, patients, how):
    patients, columns = [*range(20, 40), *patients], {}
    if how == "column":
        columns["split"] = lambda n: "test" if n in (0, 20) else "val" if n in (1, 21) else "train"
    rows = {"a.csv": range(60)} if how != "files" else {"a.csv": range(1, 58), "b.csv": [0, 58, 59]}
    write_files(site, {name: table(ns, Patient=patients.__getitem__, **columns) for name, ns in rows.items()})
    files = {"train": "a.csv", "test": "b.csv"} if how == "files" else {"annotations": "a.csv"}
    try:
        dataset = load_site(site, columns={"group": "patient"}, **files)
    except FedaimError as error:
        assert how != "hash" and "cannot be kept apart" in str(error)
        return
    groups = [{patients[number] for number in split} for split in numbers(dataset)]
    assert sum(map(len, groups)) == len(set.union(*groups))
    assert len(all_samples(dataset)) + len(dataset.skipped) == 60


def test_a_group_column_is_used_and_a_patient_column_is_pointed_out(site):
    write_files(
        site,
        {"a.csv": table(range(60), group=lambda n: n // 6), "b.csv": table(range(60), patient_id=lambda n: n // 6)},
    )
    assert all(len(split) % 6 == 0 for split in numbers(load_site(site, annotations="a.csv")))
    assert 'set columns = { group = "patient_id" }' in load_site(site, annotations="b.csv").notes[0]
    write_files(site, {"c.csv": table(range(60), group=lambda n: ["treated", "control"][n % 2])})
    with pytest.raises(FedaimError, match="its 2 groups cannot be kept apart"):
        load_site(site, annotations="c.csv")
    assert len(all_samples(load_site(site, annotations="c.csv", columns={"group": ""}))) == 60


def test_images_keep_their_earlier_splits_whatever_their_names_and_marks_become(site):
    write_files(site, {"a.csv": table(range(40))})
    first = load_site(site, annotations="a.csv")
    history = History(splits=json.loads(json.dumps(first.splits_by_content())))
    assert load_site(site, annotations="a.csv", history=history).content_id() == first.content_id()
    before = numbers(first)
    write_files(site, {f"images/{n}.png": png(59 - n) for n in range(60)})
    write_files(site, {"b.csv": table(range(60), split=lambda n: "train")})
    for file in ("b.csv", "a.csv"):
        later = load_site(site, annotations=file, history=history)
        assert all(now & set(range(40)) <= then for now, then in zip(numbers(later), before, strict=True))
        assert "keep the split that they or their group had" in later.notes[0]


def test_a_new_image_follows_its_group_into_the_earlier_split(site):
    write_files(
        site, {"a.csv": table(range(30), group=lambda n: n), "b.csv": table(range(60), group=lambda n: f"p{n % 30}")}
    )
    first = load_site(site, annotations="a.csv")
    later = load_site(site, annotations="b.csv", history=History(splits=first.splits_by_content()))
    assert numbers(later) == [split | {n + 30 for n in split} for split in numbers(first)]


def test_a_run_goes_on_with_its_stored_samples_in_a_release_that_reads_the_files_otherwise(site, monkeypatch):
    write_files(site, {"a.csv": table(range(30))})
    client = {"name": "a", "task": "captioning", "images": site / "images", "annotations": site / "a.csv"}
    settings = {"topology": "hfl", "features": {"backbone": "pixels"}, "clients": [client]}
    run = partial(fedaim.run, settings, site / "run", overrides={**TINY, "rounds": 1})
    with monkeypatch.context() as misreading:
        misreading.setattr("fedaim.data.reading.as_texts", lambda cell: [str(cell).upper()])
        scores = run()
    (site / "run/state/a.json").unlink()
    assert run() == scores
    assert json.loads((site / "run/clients/a/predictions.json").read_text())[0]["caption"].isupper()
    write_files(site, {"a.csv": table(range(31))})
    with pytest.raises(FedaimError, match="holds a different run"):
        run()
