"""Each architecture that is accepted as a backbone, small and with random weights."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from fedaim import FedaimError
from fedaim.features.backbones import open_backbone
from fedaim.features.backbones.base import WORD_PROMPT
from fedaim.features.backbones.transformers_models import VISION_ONLY, WITH_TEXT_SIDE
from fedaim.features.pretrained import Pretrained
from fedaim.settings.model import FeatureSettings
from tests.models.test_backbones import TEXT, TOWER, save_tokenizer

SIDE = 192
VIT = {**TOWER, "image_size": SIDE, "patch_size": 16}
STAGES = {"hidden_sizes": [32, 32, 32, 32], "depths": [1, 1, 1, 1]}
WINDOWS = {"image_size": SIDE, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]}
SMALL = {
    **dict.fromkeys(WITH_TEXT_SIDE, {"vision_config": VIT, "text_config": TEXT, "projection_dim": 16}),  # noqa: RUF024
    **dict.fromkeys(["convnext", "convnextv2", "dinov3_convnext", "poolformer", "resnet"], STAGES),
    **dict.fromkeys(["swin", "swinv2"], WINDOWS),
    "bit": {**STAGES, "num_groups": 1},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    "focalnet": {**STAGES, "image_size": SIDE, "embed_dim": 8},
    "hiera": {"image_size": [SIDE, SIDE], "embed_dim": 8, "depths": [1, 1, 1, 1]},
    "levit": {"image_size": 2 * SIDE, "depths": [1, 1, 1]},
    "mobilenet_v1": {"depth_multiplier": 0.1},
    "mobilenet_v2": {"depth_multiplier": 0.1},
    "mobilevit": {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7},
    "mobilevitv2": {"width_multiplier": 0.1, "n_attn_blocks": [0, 0, 0]},
    "pvt": {**STAGES, "image_size": SIDE, "num_attention_heads": [1, 1, 1, 1]},
    "regnet": {**STAGES, "groups_width": 32},
    "segformer": {**STAGES, "num_attention_heads": [1, 1, 1, 1]},
    "swiftformer": {"embed_dims": [8, 8, 8, 8], "depths": [2, 2, 2, 2]},
}
GREY = Image.new("RGB", (60, 90), "lightblue")


def saved(folder, kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL.get(kind, VIT))
    model, side = transformers.AutoModel.from_config(config), SMALL.get(kind, VIT).get("image_size", SIDE)
    for layer in model.modules():
        # Some start so small that nothing is left after many layers.
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_parameters()
        elif hasattr(layer, "attention_biases"):  # LeViT shrinks its grid by attention, which must look nearby
            layer.attention_biases.data[:, 0] = 20
    model.save_pretrained(folder)
    side = int(np.max(side))
    transformers.SiglipImageProcessor(size={"height": side, "width": side}).save_pretrained(folder)
    save_tokenizer(folder)
    return open_backbone(FeatureSettings(backbone=str(folder)))


def assert_cells_lie_where_the_image_does(backbone):
    marked = GREY.copy()
    marked.paste("red", (40, 15, 50, 30))
    with torch.no_grad():
        plain, again, changed = backbone.features([GREY, GREY, marked]).cpu().numpy()
    change = np.linalg.norm(changed - plain, axis=1)[1:].reshape(6, 6)
    row, column = np.unravel_index(change.argmax(), change.shape)
    assert np.allclose(plain, again, rtol=2e-3, atol=1e-3) and row < 3 <= column, change


def quick_or_not(kind):
    is_quick = kind in ("vit_mae", "aimv2_vision_model", "swin", *WITH_TEXT_SIDE)
    return pytest.param(kind, marks=() if is_quick else pytest.mark.faults)


@pytest.mark.parametrize("kind", [quick_or_not(k) for k in VISION_ONLY + WITH_TEXT_SIDE if k != "timm_wrapper"])
def test_a_mark_at_the_top_right_changes_a_cell_there(tmp_path, kind):
    assert_cells_lie_where_the_image_does(saved(tmp_path, kind))


@pytest.mark.faults
@pytest.mark.parametrize(
    ("architecture", "options"),
    [("test_resnet", {}), ("test_vit", {}), ("swin_tiny_patch4_window7_224", {"embed_dim": 6, "depths": [1, 1]})],
)
def test_the_same_for_timms_models(tmp_path, architecture, options):
    import timm

    torch.manual_seed(0)
    timm.models.save_for_hf(timm.create_model(architecture, **options), tmp_path, safe_serialization=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "model_args": options}))
    assert_cells_lie_where_the_image_does(open_backbone(FeatureSettings(backbone=str(tmp_path))))


@pytest.mark.parametrize("kind", sorted(set(WITH_TEXT_SIDE) - {"siglip"}))  # SigLIP was trained with its padding
def test_padding_does_not_change_a_words_vector(tmp_path, kind):
    backbone = saved(tmp_path, kind)
    tokenizer, words = backbone.source.load("AutoTokenizer"), ["red", "red circle top"]
    for word, vector in zip(words, backbone.embed_words(words), strict=True):
        ids = torch.tensor([tokenizer(WORD_PROMPT.format(word))["input_ids"]], device=backbone.device)
        expected = backbone.model.get_text_features(input_ids=ids).pooler_output[0].detach().cpu()
        assert vector == pytest.approx(expected.numpy(), abs=1e-5)


@pytest.mark.parametrize("kind", ["vit_mae", "chinese_clip"])
def test_features_that_were_misread_are_not_taken_from_the_cache(tmp_path, kind):
    assert saved(tmp_path, kind).key != f"{Pretrained(str(tmp_path), '').key}-6x6"


@pytest.mark.parametrize("kind", ["siglip2", "aimv2", "yolos", "gpt2"])
def test_other_architectures_are_refused_by_name(tmp_path, kind):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(FedaimError, match=f"the architecture {kind},"):
        open_backbone(FeatureSettings(backbone=str(tmp_path)))
