"""Features that are extracted in integers stay near the exact ones, and never stand in for them."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import fedaim
from fedaim.data.demo import write_demo
from fedaim.features.backbones import open_backbone
from fedaim.features.cache import FeatureCache
from fedaim.machine.devices import has_int8
from fedaim.machine.int8 import Int8Linear
from fedaim.settings.model import FeatureSettings
from tests.data.sites import load_site
from tests.models.test_backbones import TEXT, save_tokenizer
from tests.support import NO_DOWNLOAD, TINY

pytestmark = pytest.mark.skipif(not has_int8(torch.device("cpu")), reason="this processor extracts in float32")


@given(st.integers(0, 10**6), st.sampled_from([1, 30, 1000]))
def test_an_outlying_channel_spoils_no_product_and_no_row_affects_another(seed, outlier):
    torch.manual_seed(seed)
    exact, inputs = (
        nn.Linear(256, 64).requires_grad_(False),
        torch.randn(5, 256) * torch.tensor([0, 1e-3, 1, 1, 1e4])[:, None],
    )
    inputs[:, 7] *= outlier
    rounded = Int8Linear(exact)
    assert F.cosine_similarity(rounded(inputs), exact(inputs)).min() > 0.999
    torch.testing.assert_close(rounded(inputs[2:3]), rounded(inputs)[2:3], atol=0.02 * outlier, rtol=0)


def test_sites_of_both_precisions_agree_on_the_backbone_and_a_model_keeps_its_own(tmp_path, monkeypatch):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.SiglipConfig(
        text_config=TEXT | {"projection_size": 256}, vision_config=sizes | {"image_size": 96}
    )
    transformers.SiglipModel(config).save_pretrained(folder := tmp_path / "siglip")
    transformers.SiglipImageProcessor(size={"height": 96, "width": 96}).save_pretrained(folder)
    save_tokenizer(folder)
    file = write_demo(tmp_path / "data", {"a": "vqa"}, scene_count=10)
    dataset, found = load_site(tmp_path / "data/a", "vqa", train="questions_train.csv"), {}
    for precision in ("auto", "float32"):
        monkeypatch.setenv("FEDAIM_PRECISION", precision)
        (cache := FeatureCache(open_backbone(FeatureSettings(backbone=str(folder))))).fill(dataset)
        found[precision] = cache.extractor.key, cache.load(list(dataset.digests.values())).frames.float()
    (key, rounded), (same, exact) = found.values()
    assert (
        key == same and not np.array_equal(rounded, exact) and F.cosine_similarity(rounded, exact, dim=-1).min() > 0.99
    )

    fedaim.run(
        file, tmp_path / "run", overrides=TINY | NO_DOWNLOAD | {"topology": "hfl", "features.backbone": str(folder)}
    )
    monkeypatch.setenv("FEDAIM_PRECISION", "auto")
    assert not fedaim.load_model(tmp_path / "run/clients/a")._backbone.in_int8
