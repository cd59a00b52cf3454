"""The faster ways to multiply and attend give what the plain ones give."""

import pytest
import torch
from torch.nn import functional as F

from fedaim.aimnet.blocks import MANY_QUERIES, attend
from fedaim.machine import products
from fedaim.models.captioning.captioner import RegionAttention

MATMUL = torch.backends.mkldnn.matmul


@pytest.fixture
def suitable_processor(monkeypatch):
    monkeypatch.setattr(products, "_loses_nothing", lambda: True)


@pytest.mark.parametrize("shape", [(32, 768, 512), (576, 192, 192), (2000, 192, 768)])
def test_products_stay_in_float32(shape):
    torch.manual_seed(0)
    left, right = torch.randn(shape[:2]), torch.randn(shape[1:])
    with products.fast_products():
        product = left @ right
    assert (product - left.double() @ right.double()).abs().max() < 1e-3  # bf16 is off by over 0.1


def test_torch_is_left_as_found_once_the_last_user_has_gone(suitable_processor):
    first, second = products.fast_products(), products.fast_products()
    first.__enter__()
    with pytest.raises(KeyError), second:
        first.__exit__(None, None, None)
        assert MATMUL.fp32_precision == "bf16"
        raise KeyError
    assert (MATMUL.fp32_precision, torch.get_float32_matmul_precision()) == ("none", "highest")


def test_a_programs_own_precision_stays(suitable_processor):
    MATMUL.fp32_precision = "ieee"
    try:
        with products.fast_products():
            assert MATMUL.fp32_precision == "ieee"
        assert MATMUL.fp32_precision == "ieee"
    finally:
        MATMUL.fp32_precision = "none"


@pytest.mark.parametrize("queries", [1, 36, MANY_QUERIES])
def test_attention_is_torchs(queries):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 3, queries, 8), torch.randn(2, 3, 37, 8), torch.randn(2, 3, 37, 8)
    torch.testing.assert_close(attend(q, k, v), F.scaled_dot_product_attention(q, k, v))


@pytest.mark.parametrize("is_training", [False, True])
def test_additive_attention_is_the_papers(is_training):
    torch.manual_seed(0)
    attention, states = RegionAttention(16).train(is_training), torch.randn(3, 5, 16)
    keys = attention.region_key(3 * torch.randn(3, 7, 16))
    plain = (keys[:, None] + attention.state_key(states)[:, :, None]).tanh() @ attention.relevance
    torch.testing.assert_close(attention(keys, states), plain)
