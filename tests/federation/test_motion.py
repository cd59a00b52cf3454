"""The decoder `motion`: sites that learn from the pixels of clips."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.numpy import load_file
from torch.nn import functional as F

import fedaim
from fedaim.aimnet.motion import Stem
from fedaim.data.demo import write_clips, write_demo
from fedaim.data.samples import Sample
from fedaim.errors import FedaimError
from fedaim.features.backbones.pixels import SMALL_PIXELS, PixelBackbone
from fedaim.features.seen import Seen
from fedaim.models.folder import read_model
from fedaim.models.motion.jitter import jittered
from fedaim.training.trainer import Trainer
from tests.data.volumes import write_video
from tests.support import TINY, as_flags, scores_and_models, server_weights

MOTION = {**TINY, "clients.*.decoder": "motion", "model.encoder": "mamba-nd", "model.encoder_depth": 2}
QUESTION = "Does it get brighter?"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    file = write_demo(tmp_path_factory.mktemp("data"), {"writes": "captioning", "answers": "vqa"}, scene_count=10)
    for name in ("writes", "answers"):
        write_clips(file.parent / name, 10, name)
    return file


@pytest.fixture(scope="module")
def run(file, tmp_path_factory):
    fedaim.run(file, out := tmp_path_factory.mktemp("run"), overrides=MOTION)
    return out


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Each of 20 frames, and beside its reverse. One training answer is a single clip's."""
    pytest.importorskip("av")
    folder, rows = tmp_path_factory.mktemp("videos"), ["image,question,answer,split"]
    for number in range(16):
        levels, split = [5 * number + 7 * frame for frame in range(20)], ("train", "train", "val", "test")[number % 4]
        for answer, shown in (("yes", levels), ("no", levels[::-1])):
            write_video(folder / f"clips/{number}{answer}.mp4", shown)
            rows.append(f"{number}{answer}.mp4,{QUESTION},{answer},{split}")
    (folder / "questions.csv").write_text("\n".join([*rows, "0yes.mp4,Who is it?,Zyxwv,train"]))
    client = 'name = "a"\ntask = "vqa"\nimages = "clips"\nannotations = "questions.csv"\n'
    (folder / "f.toml").write_text(f'topology = "hfl"\n[features]\nbackbone = "pixels"\n[[clients]]\n{client}')
    return folder / "f.toml"


def test_both_tasks_share_the_stem_and_the_encoder_and_nothing_else(cli, run):
    first, second = (load_file(run / "clients" / site / "model.safetensors") for site in ("writes", "answers"))
    shared = first.keys() & second.keys()
    assert shared == {name for name in first if name.startswith("motion.")} and any("A_log" in name for name in shared)
    assert all(np.array_equal(first[name], second[name]) for name in shared)
    assert {name[name.index("motion.") :] for name in server_weights(run)} == shared
    assert "motion encoder" in (run / "report.html").read_text() and cli("audit", run).code == 0


def test_it_resumes_to_the_same_bits(file, run, monkeypatch, tmp_path):
    run_round = Trainer.run_round
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "run_round", lambda own, n: 1 / 0 if n == 2 else run_round(own, n))
        fedaim.run(file, tmp_path, overrides=MOTION)
    fedaim.run(file, tmp_path, overrides=MOTION)
    assert scores_and_models(tmp_path) == scores_and_models(run)


def test_a_later_run_goes_on_from_its_weights(file, run, tmp_path):
    fedaim.run(file, tmp_path, overrides={**MOTION, "rounds": 1, "training.learning_rate": 1e-9}, start_from=run)
    then, now = (load_file(folder / "clients/writes/model.safetensors") for folder in (run, tmp_path))
    assert all(now[name] == pytest.approx(then[name], abs=1e-6) for name in then)


@pytest.mark.parametrize(("site", "question"), [("writes", ""), ("answers", QUESTION)])
def test_padding_changes_no_result(run, site, question):
    model, rng = read_model(run / "clients" / site)[0], np.random.default_rng(0)
    clips = [rng.normal(size=(length, 37, 48)).astype(np.float16) for length in (3, 1, 8, 3)]
    asked = [[Sample(0, "", (), question)]]
    with torch.no_grad():
        together = model.rank(Seen.of(clips), asked * len(clips), 2)
        assert together == [pytest.approx(model.rank(Seen.of([clip]), asked, 2)[0], rel=1e-4) for clip in clips]


def test_a_site_with_both_tasks_has_one_model(file, tmp_path):
    also = {split: f"answers/captions_{split}.json" for split in ("train", "val", "test")}
    scores = fedaim.run(file, tmp_path, overrides={**MOTION, "rounds": 1, "clients.answers.also": also})
    assert {"accuracy", "CIDEr"} <= scores["answers"].keys()


def test_long_clips_on_pixels_get_it_by_default_and_learn_which_way_time_runs(cli, videos, tmp_path):
    brief, model = as_flags({**TINY, "training.steps": 12}), tmp_path / "run/clients/a"
    outcome = cli("run", videos, *brief, "--out", tmp_path / "run")
    assert 'decoder = "motion"' in outcome.err and "evenly spaced" not in outcome.err
    assert json.loads((tmp_path / "run/metrics.json").read_text())["clients"]["a"]["test"]["accuracy"] == 100
    assert cli("run", videos, *brief, "--out", tmp_path / "run").out == outcome.out
    assert cli("export", model, "--out", tmp_path / "export").code == 0
    assert "Zyxwv" in (model / "model.json").read_text()
    assert "Zyxwv" not in (tmp_path / "export/model.json").read_text()
    exported, clip = fedaim.load_model(tmp_path / "export"), videos.parent / "clips/3no.mp4"
    assert exported.answer(clip, QUESTION).text == "no" and exported.look(clip, QUESTION).size == (32, 16)


def test_where_it_is_not_chosen_it_is_advised_with_its_cost(cli, videos, tmp_path):
    advised = cli("data", "check", videos, "--set", "features.frames=4").err
    assert "cannot see motion" in advised and "would then take roughly" in advised
    assert "cannot see motion" not in cli("data", "check", videos).err
    assert "cannot see motion" in cli("init", videos.parent, "--out", tmp_path / "f.toml").out


@pytest.mark.parametrize(
    ("setting", "cause"),
    [({"clients.*.share_decoder": True}, "motion encoder"), ({"privacy.epsilon": 8}, "concept map")],
)
def test_what_it_cannot_share_is_refused(file, tmp_path, setting, cause):
    with pytest.raises(FedaimError, match=cause):
        fedaim.run(file, tmp_path, overrides=MOTION | setting)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(1, 7), st.integers(6, 7))
def test_the_stem_is_a_strided_convolution_of_the_motion(length, grid):
    torch.manual_seed(length)
    stem, clips = Stem(3, grid, 6), torch.randn(2, length, grid * grid, 3)
    torch.nn.init.normal_(stem.still.weight)
    usual = clips.mean(1, keepdim=True)
    motion = (clips - usual) / (clips - usual).square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=0.01)
    taps = torch.cat([stem.early.weight, stem.late.weight], dim=1).view(-1, 4, 3).mT[..., None, None]
    motion, usual = (F.pad(one.unflatten(2, (grid, grid)), (0, 0, 0, grid % 2, 0, grid % 2)) for one in (motion, usual))
    cells = F.conv3d(F.pad(motion.movedim(-1, 1), (0, 0, 0, 0, 1, 2)), taps, stride=(2, 1, 1))
    cells = F.gelu(cells + stem.still(usual).movedim(-1, 1))
    merging = stem.merge.weight.view(6, 1, 2, 2, -1).movedim(-1, 1)
    expected = F.conv3d(cells, merging, stem.merge.bias, stride=(1, 2, 2)).movedim(1, -1) + stem.places
    torch.testing.assert_close(stem(clips), expected, atol=1e-5, rtol=1e-4)


def test_jitter_moves_a_picture_by_at_most_one_pixel():
    def cells_with_a_dot_at(x, y):
        picture = Image.new("RGB", (24, 24))
        picture.putpixel((x, y), (255, 0, 9))
        return PixelBackbone(6, SMALL_PIXELS).features([picture])[:, 1:]

    torch.manual_seed(0)
    near = {tuple(cells_with_a_dot_at(x, y).flatten().tolist()) for x in (7, 8, 9) for y in (14, 15, 16)}
    assert {tuple(jittered(cells_with_a_dot_at(8, 15)).flatten().tolist()) for _ in range(60)} == near
