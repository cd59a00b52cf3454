import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.numpy import load_file

import fedaim
from fedaim import FedaimError
from fedaim.aimnet.predictor import NEARBY
from fedaim.features import hub
from fedaim.features.pretrained import Pretrained
from fedaim.models import paper
from fedaim.models.text import encoder as encoders
from fedaim.models.vqa.second_opinion import premises_and_clues
from fedaim.server.coordinator import Coordinator
from tests.models.test_backbones import save_backbone
from tests.models.test_public_decoders import save_text_encoder
from tests.support import NO_DOWNLOAD, TINY

COLOURS = ["red", "green", "blue", "yellow"]
WORDS = COLOURS + COLOURS[::-1]  # by kind of image. The first four kinds mislead about the others
ASKED, TESTED = [i for i in range(24) if i % 8 < 4], range(36, 40)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Eight kinds of image, two for each word. The answerer is trained on four kinds, and tested on the others."""
    folder, random = tmp_path_factory.mktemp("opinion"), np.random.default_rng(0)
    (folder / "images").mkdir()
    for i in range(44):
        corner = np.array([i & 1, i >> 1 & 1, i >> 2 & 1], "u1") * 240
        Image.fromarray(corner + random.integers(0, 8, (48, 48, 3), "u1")).save(folder / f"images/{i}.png")
    splits = {
        "captions": ("image,caption", "a {} thing", [range(24), range(40, 42), range(42, 44)]),
        "questions": (
            "image,question,answer",
            "what colour?,{}",
            [ASKED, range(28, 32), TESTED],
        ),
    }
    text = 'topology = "vfl"\n'
    for (name, (header, row, images)), task in zip(splits.items(), ("captioning", "vqa"), strict=True):
        text += f'[[clients]]\nname = "{name}"\ntask = "{task}"\nimages = "images"\n'
        text += f'decoder = "{"butd" if task == "vqa" else "spatial"}"\n'
        for split, numbers in zip(("train", "val", "test"), images, strict=True):
            rows = [f"{i}.png,{row.format(WORDS[i % 8])}" for i in numbers]
            (folder / f"{name}_{split}.csv").write_text("\n".join([header, *rows]))
            text += f'{split} = "{name}_{split}.csv"\n'
    save_backbone(folder / "siglip", "siglip")
    (folder / "words.txt").write_text("\n".join(COLOURS))
    (folder / "f.toml").write_text(f'{text}[features]\nbackbone = "{folder / "siglip"}"\nconcepts = "words.txt"\n')
    return folder / "f.toml"


def answerer_of(file, out, settings):
    fedaim.run(file, out, overrides={**TINY, **settings})
    return json.loads((out / "metrics.json").read_text())["clients"]["questions"]


def weights_of(out):
    return load_file(out / "clients/questions/model.safetensors")


@pytest.fixture(scope="module")
def taught(file):
    encoder, out = save_text_encoder(file.parent / "bert"), file.parent / "taught"
    settings = {"rounds": 4, "training.steps": 12, "training.batch_size": 8, "training.learning_rate": 0.01}
    settings |= {"model.width": 32, "features.text_encoder": str(encoder)}
    return out, settings, answerer_of(file, out, settings)


def test_an_answerer_knows_what_only_another_sites_captions_say(file, taught, tmp_path):
    out, settings, result = taught
    assert result["second_opinion"] > 0 and result["test"]["accuracy"] == 100
    assert "Its second opinion has the weight" in (out / "report.html").read_text()
    assert answerer_of(file, tmp_path, {**settings, "model.predictor": False})["test"]["accuracy"] <= 50


def test_an_export_carries_the_text_encoder(file, taught, cli, monkeypatch, tmp_path):
    model, images = taught[0] / "clients/questions", [file.parent / f"images/{i}.png" for i in TESTED]
    assert cli("export", model, "--out", tmp_path / "out").code == 0
    monkeypatch.setattr(encoders, "_opened", {})
    shutil.move(file.parent / "bert", tmp_path / "away")
    try:
        answers = [fedaim.load_model(tmp_path / "out").ask(image, "what colour?") for image in images]
    finally:
        shutil.move(tmp_path / "away", file.parent / "bert")
    assert answers == [row["answer"] for row in json.loads((model / "predictions.json").read_text())]


@pytest.mark.parametrize("decoder", ["butd", "matching"])
def test_it_changes_no_other_weight_and_nothing_that_leaves(file, tmp_path, decoder):
    settings = {**NO_DOWNLOAD, "rounds": 2, "clients.questions.decoder": decoder, "clients.*.share_decoder": True}
    settings["privacy.send_lone_parts"] = True
    for is_on in (True, False):
        result = answerer_of(file, tmp_path / str(is_on), {**settings, "model.second_opinion": is_on})
        assert (result["second_opinion"] is not None) == is_on
    with_it, without = weights_of(tmp_path / "True"), weights_of(tmp_path / "False")
    assert with_it["home_opinion.answer.weight"].any()
    assert all(np.array_equal(with_it[name], array) for name, array in without.items() if name != "reliance")
    sent = [
        [json.loads(line)["tensors"] for line in (tmp_path / f"{is_on}/audit/questions.jsonl").read_text().splitlines()]
        for is_on in (True, False)
    ]
    assert sent[0] == sent[1] and any(name.startswith("decoder.") for name in sent[0][1])


@pytest.mark.parametrize("is_from_hub", [False, True])
def test_the_papers_answerer_trains_without_a_text_encoder_and_says_so(file, monkeypatch, tmp_path, is_from_hub):
    requests = []

    def unreachable(repository, revision):
        requests.append(repository)
        raise OSError("no network")

    monkeypatch.setattr(hub, "snapshot", unreachable)
    monkeypatch.setattr(Pretrained, "is_from_hub", is_from_hub)
    result = answerer_of(file, tmp_path, {"rounds": 1})
    assert result["second_opinion"] is None and bool(requests) == is_from_hub
    assert any("has no second opinion" in note and "features.text_encoder" in note for note in result["notes"])


def test_there_is_none_where_concepts_cannot_help(file, tmp_path):
    (tmp_path / "other.txt").write_text("top\nleft\n")
    unfit = answerer_of(file, tmp_path / "a", {**NO_DOWNLOAD, "rounds": 1, "features.concepts": tmp_path / "other.txt"})
    trained = answerer_of(file, tmp_path / "b", {**NO_DOWNLOAD, "rounds": 1, "features.detector": "mil"})
    assert unfit["second_opinion"] is None and trained["second_opinion"] is None


@pytest.mark.parametrize("had_encoder", [False, True])
def test_a_run_resumes_if_the_text_encoder_has_come_but_not_if_it_has_gone(file, monkeypatch, tmp_path, had_encoder):
    def stop(*_):
        raise KeyboardInterrupt

    def with_encoder(is_there):
        monkeypatch.setattr(paper, "optional_encoder", lambda _: encoders.TextEncoder() if is_there else None)

    with_encoder(had_encoder)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Coordinator, "_finish", stop)
        answerer_of(file, tmp_path / "run", {})
    with_encoder(not had_encoder)
    if had_encoder:
        with pytest.raises(FedaimError, match="began with a text encoder that cannot be found"):
            answerer_of(file, tmp_path / "run", {})
    else:
        assert answerer_of(file, tmp_path / "run", {})["second_opinion"] is not None
        fedaim.run(file, tmp_path / "next", overrides=TINY, start_from=tmp_path / "run")
        assert weights_of(tmp_path / "next")["home_opinion.answer.weight"].any()


@given(st.lists(st.lists(st.integers(0, 4), max_size=9), min_size=1, max_size=4), st.integers(0, 99))
def test_premises_are_of_the_last_concepts_that_a_question_names(named, seed):
    evidence = torch.from_numpy(np.random.default_rng(seed).normal(size=(len(named), 6))).float()
    evidence[:, -1] = 0
    premises, clues = premises_and_clues(None, torch.zeros(len(named), 2), evidence, named)
    for row, concepts in enumerate(named):
        scores = evidence[row, concepts[-NEARBY:] or [-1]]
        torch.testing.assert_close(premises[row, :3], torch.stack([scores[-1], scores.mean(), scores.min()]))
        assert set(clues[row, 1].nonzero()[:, 0].tolist()) == set(concepts[-NEARBY:])
