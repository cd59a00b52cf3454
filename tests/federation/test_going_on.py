"""`--from`."""

import json
import shutil

import pytest
from safetensors.numpy import load_file

import fedaim
from fedaim import FedaimError
from fedaim.aimnet.shared import initial_encoder
from fedaim.data.demo import write_demo
from tests.support import OPEN, as_flags, contents_of, scores_and_models

LEARNS = {**OPEN, "topology": "hfl", "training.steps": 10, "training.learning_rate": 0.01, "model.dropout": 0}
BRIEF = {**LEARNS, "rounds": 1, "training.steps": 1}
STILL = {**BRIEF, "training.learning_rate": 1e-9}


def clients_of(run):
    return json.loads((run / "metrics.json").read_text())["clients"]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    file = write_demo(folder / "data", {"a": "vqa", "b": "vqa"}, scene_count=20)
    file.write_text(file.read_text().replace('name = "a"', 'name = "a"\ndecoder = "butd"'))  # it has rows for words
    fedaim.run(file, folder / "2026", overrides=LEARNS)
    return file, folder / "2026"


@pytest.fixture
def file(first, tmp_path):
    return shutil.copytree(first[0].parent, tmp_path / "data") / first[0].name


def test_it_starts_where_the_old_run_ended_and_then_needs_it_no_more(cli, first, file, tmp_path):
    old, new = shutil.copytree(first[1], tmp_path / "2026"), tmp_path / "2027"
    before = contents_of(old)
    assert cli("run", file, *as_flags(STILL), "--from", old, "--out", new).code == 0
    assert contents_of(old) == before
    for name, client in clients_of(new).items():
        then, now = (load_file(run / f"clients/{name}/model.safetensors") for run in (old, new))
        for key in (key for key in then if "map_weight" not in key and "concept_map" not in key):
            assert now[key] == pytest.approx(then[key], abs=1e-5), key
        assert client["ancestors"] == ["2026 (3 rounds, 2 sites)"]
    assert "2026 (3 rounds, 2 sites)" in (new / "report.html").read_text()

    shutil.rmtree(old)
    finished = scores_and_models(new)
    shutil.rmtree(new / "state")
    for path in (new / "server").glob("checkpoint*"):
        path.unlink()
    fedaim.run(file, new, overrides=STILL)
    assert scores_and_models(new) == finished
    shutil.rmtree(new / "origin")
    assert "Give --from again" in cli("run", file, *as_flags(STILL), "--out", new).error


def test_words_keep_their_rows_and_images_their_splits_when_the_data_changes(first, file, tmp_path):
    train, test = (file.parent / f"a/questions_{split}.csv" for split in ("train", "test"))
    header, *rows = train.read_text().splitlines()
    moved = [row for row in test.read_text().splitlines() if row.startswith("scene_0019")]
    rows = [row for row in rows if not row.startswith("scene_0000")] + ["scene_0001.png,any zebra?,stripy"] * 99
    train.write_text("\n".join([header, *rows, *moved]))
    test.write_text("\n".join(row for row in test.read_text().splitlines() if row not in moved))
    fedaim.run(file, tmp_path / "new", overrides={**BRIEF, "training.learning_rate": 1e-9}, start_from=first[1])

    old, new = (json.loads((run / "clients/a/model.json").read_text()) for run in (first[1], tmp_path / "new"))
    assert new["answers"][0] == "stripy" and "zebra" in new["words"] and "zebra" not in old["words"]
    then, now = (load_file(run / "clients/a/model.safetensors") for run in (first[1], tmp_path / "new"))
    for name, key, offset in (("classifier.weight", "answers", 0), ("embedding", "words", 4)):
        for word in set(old[key]) & set(new[key]):
            expected = then[name][offset + old[key].index(word)]
            assert now[name][offset + new[key].index(word)] == pytest.approx(expected, abs=1e-6)
    assert clients_of(tmp_path / "new")["a"]["images"] == {"train": 15, "val": 2, "test": 2}
    assert "does not make the weights forget" in (tmp_path / "new/report.html").read_text()


def test_a_shared_decoder_goes_on_with_the_words_that_it_keeps_at_home(file, tmp_path):
    train = file.parent / "a/questions_train.csv"
    train.write_text(train.read_text() + "scene_0001.png,any zqx?,stripy\n")
    shared = {**BRIEF, "clients.*.decoder": "butd", "clients.*.share_decoder": True}
    fedaim.run(file, tmp_path / "old", overrides=shared)
    fedaim.run(
        file, tmp_path / "new", overrides={**shared, "training.learning_rate": 1e-9}, start_from=tmp_path / "old"
    )
    then, now = (load_file(tmp_path / run / "clients/a/model.safetensors") for run in ("old", "new"))
    for name in ("home_embedding", "home_classifier.weight"):
        assert then[name].any() and now[name] == pytest.approx(then[name], abs=1e-6)


def test_a_part_that_was_at_home_is_not_lost_when_a_second_site_comes_to_share_it(tmp_path):
    file = write_demo(tmp_path, {"c": "captioning", "a": "vqa", "b": "vqa"}, scene_count=10)
    founders = tmp_path / "founders.toml"
    founders.write_text(file.read_text().rpartition("[[clients]]")[0])
    fedaim.run(founders, tmp_path / "old", overrides={**LEARNS, "topology": "ftl", "rounds": 1})
    assert not any(name.startswith("vqa/") for name in load_file(tmp_path / "old/server/aimnet.safetensors"))
    still = {**BRIEF, "topology": "ftl", "training.learning_rate": 1e-9}
    fedaim.run(file, tmp_path / "new", overrides=still, start_from=tmp_path / "old")
    then, now = (load_file(tmp_path / run / "clients/a/model.safetensors") for run in ("old", "new"))
    spec, name = fedaim.load_model(tmp_path / "old/clients/a")._model.spec, "aimnet.mapping.0.weight"
    untrained = initial_encoder(spec.settings, spec.shape, 0).state_dict()[name].numpy()
    assert abs(then[f"shared.{name}"] - untrained).max() > 0.01
    assert now[f"shared.{name}"] == pytest.approx((then[f"shared.{name}"] + untrained) / 2, abs=1e-6)  # a's and b's


def test_a_newcomer_starts_from_the_shared_weights_alone(first, tmp_path):
    file, weights = write_demo(tmp_path, {"z": "vqa"}, scene_count=10), first[1] / "server/aimnet.safetensors"
    fedaim.run(file, tmp_path / "new", overrides=STILL, start_from=weights)
    now = load_file(tmp_path / "new/clients/z/model.safetensors")
    for name, array in load_file(weights).items():
        if "concept_map" not in name or name.endswith("centre"):  # the rest of the map took a step
            assert now["shared." + name.partition("/")[2]] == pytest.approx(array, abs=1e-6)
    with pytest.raises(FedaimError, match="does not fit this model"):
        fedaim.run(file, tmp_path / "wide", overrides={**BRIEF, "model.width": 32}, start_from=weights)


def test_what_cannot_be_gone_on_from_is_named(cli, first, file, tmp_path):
    def error(old, *flags, out=tmp_path / "new"):
        return cli("run", file, *as_flags(LEARNS), "--from", old, "--out", out, *flags).error

    assert "another model.width" in error(first[1], "--set", "model.width=32")
    assert "holds no run.json" in error(file.parent) and "holds no run.json" in error(tmp_path / "nowhere")
    assert "is not a run's server/aimnet.safetensors" in error(file)
    assert "must stay as it is" in error(first[1], out=first[1] / "next")
    assert "did not start from" in error(first[1], out=first[1])
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(("name", "run"), [("plain", "finished"), ("shared", "half-finished")])
def test_it_goes_on_from_a_released_run(released, name, run):
    before, still = contents_of(released / run), {"rounds": 1, "training.learning_rate": 1e-9}
    fedaim.run(released / f"{name}.toml", released / "next", overrides=still, start_from=released / run)
    assert contents_of(released / run) == before
    then, now = (
        load_file(released / path) for path in (f"{run}/state/d.safetensors", "next/clients/d/model.safetensors")
    )
    assert now["classifier.weight"] == pytest.approx(then["model/classifier.weight"], abs=1e-6)
    assert then["model/classifier.weight"].any()
