"""Sites whose samples have several frames, beside sites with pictures."""

import json
import random

import numpy as np
import pytest
import torch
from PIL import Image

import fedaim
from fedaim.aimnet.frames import pool_frames
from fedaim.data import clips
from fedaim.data.demo import write_clips, write_demo
from fedaim.features.seen import Seen
from fedaim.models.folder import read_model
from fedaim.settings.catalog import DECODERS
from fedaim.training.trainer import Trainer
from tests.data.volumes import rearranged, voxels, write_nifti, write_series, write_video
from tests.support import TINY, as_flags, scores_and_models

MAMBA = {**TINY, "model.encoder": "mamba-nd", "features.frames": 6}
QUESTION = "Which way does the shape move?"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    file = write_demo(tmp_path_factory.mktemp("data"), {"pictures": "captioning", "clips": "vqa"}, scene_count=20)
    write_clips(file.parent / "clips", 10, "test")
    return file


@pytest.fixture(scope="module")
def run(file, tmp_path_factory):
    fedaim.run(file, out := tmp_path_factory.mktemp("run"), overrides=MAMBA)
    return out


def test_a_picture_site_and_a_clip_site_resume_to_the_same_bits(file, run, monkeypatch, tmp_path):
    run_round = Trainer.run_round
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            Trainer, "run_round", lambda own, n: 1 / 0 if (own.name, n) == ("clips", 2) else run_round(own, n)
        )
        fedaim.run(file, tmp_path, overrides=MAMBA)
    fedaim.run(file, tmp_path, overrides=MAMBA)
    assert scores_and_models(tmp_path) == scores_and_models(run)
    assert "evenly spaced, are used (features.frames)" in (run / "report.html").read_text()


@pytest.mark.slow
def test_they_are_compared(cli, file, tmp_path):
    outcome = cli("compare", file, *as_flags(MAMBA), "--seeds", 1, "--jobs", 1, "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    assert json.loads((tmp_path / "compare.json").read_text())["clients"].keys() == {"pictures", "clips"}


@pytest.mark.parametrize("site", ["pictures", "clips"])
def test_padding_changes_no_result_and_order_does(run, site):
    model, rng = read_model(run / "clients" / site)[0], np.random.default_rng(0)
    samples = [rng.normal(size=(*length, 37, 768)).astype(np.float16) for length in [(3,), (), (6,), (3,)]]
    with torch.no_grad():
        together = model.encode(Seen.of(samples)).memory
        for sample, expected in zip(samples, together, strict=True):
            torch.testing.assert_close(model.encode(Seen.of([sample])).memory[0], expected)
        backwards = model.encode(Seen.of([samples[0][::-1]])).memory[0]
    assert (backwards - together[0]).abs().mean() > 0.1


def test_pooling_leaves_a_still_clip_as_its_picture():
    picture = torch.randn(2, 1, 36, 16)
    for length in range(1, 6):
        torch.testing.assert_close(pool_frames(picture.expand(-1, length, -1, -1)), picture[:, 0])


def test_the_commands_and_the_api_take_every_kind_of_sample(cli, file, run, tmp_path):
    pytest.importorskip("av"), pytest.importorskip("nibabel"), pytest.importorskip("pydicom")
    model, names = fedaim.load_model(run / "clients/clips"), sorted(file.parent.glob("clips/images/test_clip_0000/*"))
    (expected,) = model.ask_all([names], [QUESTION])[0]
    assert next(iter(expected)) == json.loads((run / "clients/clips/predictions.json").read_text())[0]["answer"]
    assert model.ask_all([np.stack([Image.open(name) for name in names])], [QUESTION])[0] == [expected]
    assert model.ask_all([names[:1]], [QUESTION]) == model.ask_all(names[:1], [QUESTION]) != [[expected]]
    top = cli("ask", run / "clients/clips", ",".join(map(str, names)), QUESTION, "--json").json["top"]
    assert [one["probability"] for one in top] == list(expected.values())[:3]
    assert model.look(names, QUESTION).size == (96 * len(names), 96)

    volume = rearranged(voxels(), (0, 1, 2), (False,) * 3)
    (
        write_series(tmp_path / "series", *volume),
        write_nifti(tmp_path / "v.nii", *volume),
        write_video(tmp_path / "v.mp4", [0, 9]),
    )
    rows = cli("ask", run / "clients/clips", tmp_path, QUESTION, "--json").json
    assert [row["image"] for row in rows] == [str(tmp_path / name) for name in ("series", "v.mp4", "v.nii")]
    assert [one["probability"] for one in rows[0]["top"]] == pytest.approx(
        [one["probability"] for one in rows[2]["top"]]
    )
    assert len(cli("caption", run / "clients/pictures", tmp_path / "series", "--json").json) == 1


@pytest.mark.parametrize("decoder", ["subword", "transformer", "butd", "ban"])
def test_other_decoders_train_on_clips_without_mamba(tmp_path, decoder):
    file = write_demo(tmp_path, {"site": DECODERS[decoder].tasks[0]}, scene_count=10)
    write_clips(tmp_path / "site", 6, "test")
    fedaim.run(file, tmp_path / "run", overrides={**TINY, "topology": "hfl", "clients.site.decoder": decoder})
    rounds = json.loads((tmp_path / "run/metrics.json").read_text())["clients"]["site"]["rounds"]
    assert rounds[-1]["loss"] < rounds[0]["loss"]


def test_init_finds_the_clips(cli, file, tmp_path):
    write_clips(tmp_path / "site", 6, "test")
    assert cli("init", tmp_path / "site", "--out", tmp_path / "f.toml").code == 0
    found = cli("data", "check", tmp_path / "f.toml", "--set", "features.backbone=pixels", "--json").json["clients"]
    assert [(one["splits"]["train"]["images"], one["unnamed_images"]) for one in found.values()] == [(6, [])] * 2


def test_a_clips_reverse_has_the_same_frames_and_no_answer_in_common():
    for seed in range(20):
        clip = clips.random_clip(random.Random(seed))
        assert clips.draw(clip)[::-1] == clips.draw(clip.reversed())
        assert not set(clips.questions(clip)) & set(clips.questions(clip.reversed()))
