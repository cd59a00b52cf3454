"""Real architectures with small random weights, loaded from local folders and files."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import fedaim
from fedaim import FedaimError
from fedaim.data.scenes import concept_words
from fedaim.features.backbones import open_backbone
from fedaim.features.extraction import Features
from fedaim.server.coordinator import Coordinator
from fedaim.settings.model import FeatureSettings
from tests.support import NO_DOWNLOAD, TINY

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {**TOWER, "image_size": 48, "patch_size": 8}
TEXT = {**TOWER, "vocab_size": 32, "max_position_embeddings": 8, "eos_token_id": 0}
CONFIGS = {
    "siglip": {"vision_config": VISION, "text_config": TEXT},
    "clip": {"vision_config": VISION, "text_config": TEXT, "projection_dim": 16},
    "dinov2": VISION,
    "resnet": {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]},
}
IMAGES = [Image.effect_noise((70, 40), 60).convert("RGB"), Image.new("RGB", (20, 90), "red")]


def save_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["<p>", *concept_words()])}, "<p>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<p>").save_pretrained(folder)


def save_backbone(folder, kind, seed=0):
    torch.manual_seed(seed)
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **CONFIGS[kind])).save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 48, "width": 48}).save_pretrained(folder)
    save_tokenizer(folder)
    return FeatureSettings(backbone=str(folder))


@pytest.mark.parametrize("kind", CONFIGS)
def test_transformers_models_give_the_whole_image_and_36_cells(tmp_path, kind):
    backbone = open_backbone(save_backbone(tmp_path, kind))
    features = backbone.extract(IMAGES)
    assert features.shape == (2, 37, 16) and not np.allclose(features[0], features[1])
    assert backbone.has_text_side == (kind in ("siglip", "clip"))
    if backbone.has_text_side:
        pixels = backbone.processor(IMAGES[1], return_tensors="pt").to(backbone.device)
        expected = backbone.model.get_image_features(**pixels).pooler_output[0].detach().cpu()
        assert features[1, 0] == pytest.approx(expected.numpy(), abs=0.01)
        assert backbone.embed_words(["red", "blue", "top"]).shape == (3, 16)
    assert open_backbone(save_backbone(tmp_path, kind, seed=1)).key != backbone.key


def test_torchvision_with_a_local_file(tmp_path):
    from torchvision.models import resnet18

    torch.save(resnet18().state_dict(), tmp_path / "weights.pth")
    settings = {"weights": tmp_path / "weights.pth"}
    assert open_backbone(FeatureSettings(backbone="torchvision:resnet18", **settings)).extract(IMAGES).shape == (
        2,
        37,
        512,
    )
    with pytest.raises(FedaimError, match="does not hold resnet34's weights"):
        open_backbone(FeatureSettings(backbone="torchvision:resnet34", **settings)).extract(IMAGES)
    with pytest.raises(FedaimError, match="Did you mean 'resnet50'"):
        open_backbone(FeatureSettings(backbone="torchvision:resnet5o"))


def test_settings_that_cannot_work_are_named(tmp_path):
    with pytest.raises(FedaimError, match="could not be loaded"):
        open_backbone(FeatureSettings(backbone=str(tmp_path)))
    with pytest.raises(FedaimError, match="no text side"):
        Features(FeatureSettings(backbone="pixels", detector="zero-shot"))


def test_a_zero_shot_run_shares_no_detector_and_its_model_predicts_from_files(federation, tmp_path):
    save_backbone(tmp_path / "siglip", "siglip")
    fedaim.run(
        federation, tmp_path / "run", overrides={**TINY, **NO_DOWNLOAD, "features.backbone": str(tmp_path / "siglip")}
    )
    assert "detector" not in (tmp_path / "run/audit/site-a.jsonl").read_text()
    saved = json.loads((tmp_path / "run/clients/site-a/predictions.json").read_text())
    images = [federation.parent / f"site-a/images/scene_{row['image_id']:04}.png" for row in saved]
    assert fedaim.load_model(tmp_path / "run/clients/site-a").caption_all(images) == [row["caption"] for row in saved]


def test_a_run_does_not_resume_on_a_folder_whose_weights_have_changed(federation, tmp_path, monkeypatch):
    overrides = {**TINY, **NO_DOWNLOAD, "features.backbone": save_backbone(tmp_path / "eyes", "siglip").backbone}
    one_round = Coordinator._round

    def stop_at_the_second(coordinator, number):
        if number == 2:
            raise KeyboardInterrupt
        one_round(coordinator, number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Coordinator, "_round", stop_at_the_second)
        fedaim.run(federation, tmp_path / "run", overrides=overrides)
    save_backbone(tmp_path / "eyes", "siglip", seed=1)
    with pytest.raises(FedaimError, match="eyes have changed since this run began"):
        fedaim.run(federation, tmp_path / "run", overrides=overrides)
