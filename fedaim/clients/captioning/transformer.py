"""A transformer captioner, trained from scratch, with cached decoding."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.blocks import join_heads, split_heads
from fedaim.clients.captioning.beam_search import State
from fedaim.clients.site_model import MAX_LENGTH
from fedaim.config import ModelSettings

LAYERS = 2


class TransformerDecoder(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.5 * torch.randn(MAX_LENGTH + 1, settings.width))
        self.layers = nn.ModuleList(Layer(settings) for _ in range(LAYERS))
        self.image_keys = nn.Linear(settings.width, 2 * LAYERS * settings.width)
        # The output layer is tied to the embedding, which the residual stream would otherwise just echo.
        self.output = nn.Sequential(
            nn.LayerNorm(settings.width), nn.Linear(settings.width, settings.width), nn.LayerNorm(settings.width)
        )
        self.dropout, self.heads = nn.Dropout(settings.dropout), settings.heads

    def prepare(self, memory: Tensor) -> tuple[Tensor, ...]:
        """Each layer's keys and values of the image, computed once for all its words and beams."""
        return tuple(split_heads(part, self.heads) for part in self.image_keys(memory).chunk(2 * LAYERS, dim=-1))

    def forward(self, image: tuple[Tensor, ...], words: Tensor, state: State = ()) -> tuple[Tensor, State]:
        """words (B, texts, T, width) > the same shape. With a state, T is 1."""
        seen = state[0].shape[2] if state else 0
        x = self.dropout(words + self.positions[seen : seen + words.shape[2]])
        caches: list[Tensor] = []
        for i, layer in enumerate(self.layers):
            x, *cache = layer(x, image[2 * i : 2 * i + 2], state[2 * i : 2 * i + 2])
            caches += cache
        return self.output(x), tuple(caches)


class Layer(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width, self.heads = settings.width, settings.heads
        self.own = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.image_query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.own_out, self.image_out = nn.Linear(width, width), nn.Linear(width, width)
        self.ffn = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, image: tuple[Tensor, Tensor], cache: State) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (split_heads(part, self.heads) for part in self.own(x).flatten(0, 1).chunk(3, dim=-1))
        if cache:
            k, v = torch.cat([cache[0], k], dim=2), torch.cat([cache[1], v], dim=2)
        earlier = join_heads(F.scaled_dot_product_attention(q, k, v, is_causal=not cache))
        x = x + self.dropout(self.own_out(earlier)).view(x.shape)
        queries = split_heads(self.image_query(x).flatten(1, 2), self.heads)  # all of an image's texts at once
        regions = join_heads(F.scaled_dot_product_attention(queries, *image))
        x = x + self.dropout(self.image_out(regions)).view(x.shape)
        return x + self.dropout(self.ffn(x)), k, v
