"""Attention for transformers' models that is quicker on a CPU than their own."""

from typing import Any

import torch
from torch import Tensor, nn

_SCORES_IN_CACHE = 2**20
_PLAIN_OPTIONS = ("softcap", "s_aux", "position_bias", "dropout")  # with any of these set, the formula is another


def register() -> str:
    """Returns the name to give transformers as `attn_implementation`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register("fedaim", _attend)
    AttentionMaskInterface.register("fedaim", AttentionMaskInterface()["sdpa"])
    return "fedaim"


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """query (B, heads, L, D), key and value (B, groups, S, D) > (B, L, heads, D)"""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    mask, (batch, heads, length, width) = attention_mask, query.shape
    is_causal = options.get("is_causal", getattr(module, "is_causal", True)) is not False and mask is None
    is_plain = all(options.get(name) in (None, 0) for name in _PLAIN_OPTIONS)
    is_large = length * key.shape[2] >= _SCORES_IN_CACHE
    # PyTorch's fused kernel is as quick for large float32 problems, and holds no scores for the backward pass.
    if is_causal or not is_plain or (is_large and (query.dtype == torch.float32 or mask is not None)):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    query = query * (options.get("scaling") or width**-0.5)
    if is_large and heads == key.shape[1]:
        each = zip(*(x.flatten(0, 1) for x in (query, key, value)), strict=True)
        return torch.stack([(q @ k.T).softmax(-1) @ v for q, k, v in each]).view(query.shape).transpose(1, 2), None
    # The heads of a group become more rows, so that their keys and values are not copied for each.
    scores = (query.reshape(batch, key.shape[1], -1, width) @ key.mT).view(batch, heads, length, -1)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    mixed = scores.softmax(-1).view(batch, key.shape[1], -1, key.shape[2]) @ value
    return mixed.view(batch, heads, length, -1).transpose(1, 2), None
