"""Backbones in open_clip's format, against open_clip used plainly."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import fedaim
from fedaim import FedaimError
from fedaim.features.backbones import open_backbone
from fedaim.settings.model import FeatureSettings
from tests.models.test_backbones import save_tokenizer
from tests.models.test_pretrained import NAME, OLD, cut_off, stand_in  # noqa: F401
from tests.models.tiny_open_clip import TOWERS, write_open_clip
from tests.support import NO_DOWNLOAD, TINY

open_clip = pytest.importorskip("open_clip")
SQUARE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (9, 9, 3), np.uint8)).resize((70, 70))
WORDS = ["red", "blue circle"]
QUICK = ("vit", "timm-and-bert")


def opened(name):
    return open_backbone(FeatureSettings(backbone=str(name)))


@pytest.fixture(scope="module")
def revisions(tmp_path_factory):
    """What the stand-in hub serves: a model whose text side has its config and tokenizer elsewhere."""
    folder = tmp_path_factory.mktemp("revisions")
    write_open_clip(folder / OLD, "timm-and-bert", folder / "bert")
    (folder / OLD / "open_clip_pytorch_model.bin").write_text("never fetched")
    return folder


@pytest.mark.parametrize("kind", [pytest.param(k, marks=() if k in QUICK else pytest.mark.slow) for k in TOWERS])
@torch.no_grad()
def test_it_gives_open_clips_own_vectors(tmp_path, kind):
    folder = write_open_clip(tmp_path / "model", kind, tmp_path / "bert" if "bert" in kind else None)
    if "bert" in kind:
        save_tokenizer(folder)
    model, transform = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
    tokens = open_clip.get_tokenizer(f"local-dir:{folder}")([f"a photo of {word}" for word in WORDS])
    whole, texts = model.eval().encode_image(transform(SQUARE)[None]), model.encode_text(tokens)
    backbone, wide = opened(folder), Image.new("RGB", (300, 100), "grey")
    (marked := wide.copy()).paste("red", (0, 0, 80, 100))
    features = backbone.features([SQUARE, wide, marked]).cpu()
    assert features.shape == (3, 37, whole.shape[1]) and backbone.has_text_side
    torch.testing.assert_close(features[:1, 0], whole)
    torch.testing.assert_close(torch.from_numpy(backbone.embed_words(WORDS)), texts)
    changes = (features[2, 1:] - features[1, 1:]).norm(dim=-1).view(6, 6)
    assert changes[:, 0].mean() > changes[:, -1].mean()


def test_a_hub_model_trains_a_federation_and_its_export_needs_nothing_else(
    cli,
    cut_off,  # noqa: F811
    stand_in,  # noqa: F811
    revisions,
    federation,
    tmp_path,
):
    settings = {**TINY, **NO_DOWNLOAD, "rounds": 1, "features.backbone": f"hf-hub:{NAME}"}
    fedaim.run(federation, tmp_path / "run", overrides=settings)
    assert cli("export", tmp_path / "run/clients/site-a", "--out", tmp_path / "out").code == 0
    assert not any(path.endswith(".bin") for path in stand_in)
    model = fedaim.load_model(tmp_path / "run/clients/site-a")
    caption, words = model.caption(SQUARE), model._backbone.embed_words(WORDS)
    shutil.rmtree(tmp_path / "hub")
    (revisions / "bert").rename(tmp_path / "gone")
    proxy, exported = cut_off(), fedaim.load_model(tmp_path / "out")
    assert exported.caption(SQUARE) == caption and np.array_equal(exported._backbone.embed_words(WORDS), words)
    assert proxy.asked == []


def test_a_pickle_is_never_opened_nor_a_file_that_the_config_names(tmp_path, monkeypatch):
    folder = write_open_clip(tmp_path / "model")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was opened"))
    (folder / "open_clip_model.safetensors").rename(folder / "open_clip_pytorch_model.bin")
    with pytest.raises(FedaimError, match=r"has no open_clip_model\.safetensors, and fedaim opens no pickled"):
        opened(folder).extract([SQUARE])
    config = json.loads((folder / "open_clip_config.json").read_text())
    config["model_cfg"]["vision_cfg"]["timm_model_kwargs"] = {"checkpoint_path": "weights.bin"}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    with pytest.raises(FedaimError, match="needs files or code from elsewhere"):
        opened(folder)
