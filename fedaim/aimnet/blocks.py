"""The attention block B(q, kv) that aligning and integrating are built from."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.dropout import Dropout
from fedaim.settings.model import ModelSettings

MANY_QUERIES = 192  # from here on the fused kernel works in larger tiles, and saves much memory


class AttentionBlock(nn.Module):
    """FFN(MultiHeadAttention(q, kv, kv)). Pre-norm with zeroed outputs, so it starts as the identity."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width, self.heads = settings.width, settings.heads
        self.query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.key_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width))
        self.attention_out = zeroed(nn.Linear(width, width))
        self.ffn = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, settings.ffn),
            nn.ReLU(),
            zeroed(nn.Linear(settings.ffn, width)),
        )
        self.dropout = Dropout(settings.dropout)

    def forward(self, queries: Tensor, context: Tensor) -> Tensor:
        projected = self.query(queries), *self.key_value(context).chunk(2, dim=-1)
        q, k, v = (split_heads(x, self.heads) for x in projected)
        attended = join_heads(attend(q, k, v))
        x = queries + self.dropout(self.attention_out(attended))
        return x + self.dropout(self.ffn(x))


def attend(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False) -> Tensor:
    """PyTorch's fused CPU kernel is made for long sequences; on a caption or a grid, plain products are faster."""
    if not q.is_cpu or q.shape[2] >= MANY_QUERIES:
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
    q = q * q.shape[-1] ** -0.5
    if q.shape[2] == 1:
        return ((q * k).sum(-1, keepdim=True).softmax(2) * v).sum(2, keepdim=True)
    logits = q @ k.mT
    if is_causal:
        logits += logits.new_full(logits.shape[-2:], -torch.inf).triu(1)
    return logits.softmax(-1) @ v


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(B, N, width) > (B, heads, N, width / heads)"""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def zeroed(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
