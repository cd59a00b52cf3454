"""The attention block B(q, kv) that aligning and integrating are built from."""

from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.dropout import Dropout
from fedaim.settings.model import ModelSettings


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
        attended = join_heads(F.scaled_dot_product_attention(q, k, v))
        x = queries + self.dropout(self.attention_out(attended))
        return x + self.dropout(self.ffn(x))


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(B, N, width) > (B, heads, N, width / heads)"""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def zeroed(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
