"""A transformer decoder with cached decoding."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fedaim.aimnet.blocks import attend, join_heads, split_heads
from fedaim.aimnet.dropout import Dropout
from fedaim.features.batches import Groups
from fedaim.models.captioning.beam_search import State
from fedaim.models.captioning.captioner import Captioner
from fedaim.models.captioning.prefixes import AllPlaces, Prefixes
from fedaim.models.encoded import Encoded
from fedaim.models.spec import LanguageModelSize
from fedaim.models.vocabulary import PAD
from fedaim.settings.model import ModelSettings

LAYERS = 2
POSITIONS = 101  # that have a weight. Longer texts go through them again, each time with another fixed shift
Packing = Prefixes | AllPlaces


class TransformerDecoder(nn.Module):
    def __init__(self, settings: ModelSettings, pretrained: LanguageModelSize | None = None) -> None:
        """With `pretrained`, it is built like GPT-2, plus attention to the image."""
        super().__init__()
        size = pretrained or LanguageModelSize(width=settings.width, heads=settings.heads, layers=LAYERS)
        width, ffn = size.width, (4 if pretrained else 2) * size.width
        self.positions = nn.Parameter(0.5 * torch.randn(POSITIONS, width))
        self.layers = nn.ModuleList(Layer(width, size.heads, ffn, settings.dropout) for _ in range(size.layers))
        self.image_keys = nn.Linear(settings.width, 2 * size.layers * width)
        self.output: nn.Module = nn.LayerNorm(width)
        if not pretrained:  # the output layer is tied to the embedding, which a new residual stream just echoes
            self.output = nn.Sequential(self.output, nn.Linear(width, width), nn.LayerNorm(width))
        self.dropout, self.heads = Dropout(settings.dropout), size.heads

    def prepare(self, memory: Tensor) -> tuple[Tensor, ...]:
        """Each layer's keys and values of the image, computed once for all its words and beams."""
        parts = self.image_keys(memory).chunk(2 * len(self.layers), dim=-1)
        return tuple(split_heads(part, self.heads).contiguous() for part in parts)

    def forward(self, image: tuple[Tensor, ...], words: Tensor, state: State = ()) -> tuple[Tensor, State]:
        """words (B, texts, T, width) > the same shape. With a state, T is 1."""
        everywhere = AllPlaces(words.shape[:3])
        hidden, state = self.packed(image, words, everywhere, state)
        return everywhere.spread(hidden), state

    def packed(self, image: State, words: Tensor, packing: Packing, state: State = ()) -> tuple[Tensor, State]:
        """Only attention needs the words in rows; the rest works on what `packing` keeps of them."""
        seen = state[0].shape[2] if state else 0
        x = self.dropout(packing.pack(words + self._positions(seen, seen + words.shape[2])))
        caches: list[Tensor] = []
        for i, layer in enumerate(self.layers):
            x, *cache = layer(x, packing, image[2 * i : 2 * i + 2], state[2 * i : 2 * i + 2])
            caches += cache
        return self.output(x), tuple(caches)

    def _positions(self, start: int, stop: int) -> Tensor:
        if stop <= POSITIONS:
            return self.positions[start:stop]
        places, width = torch.arange(start, stop, device=self.positions.device), self.positions.shape[1]
        shifts = torch.sin((places // POSITIONS)[:, None] * torch.arange(1, width + 1, device=places.device))
        return self.positions[places % POSITIONS] + self.positions.detach().std() * shifts


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, ffn: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.own = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.image_query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.own_out, self.image_out = nn.Linear(width, width), nn.Linear(width, width)
        self.ffn = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, ffn), nn.GELU("tanh"), nn.Linear(ffn, width))
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, packing: Packing, image: State, cache: State) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (split_heads(part, self.heads) for part in packing.spread(self.own(x)).flatten(0, 1).chunk(3, -1))
        if cache:
            k, v = torch.cat([cache[0], k], dim=2), torch.cat([cache[1], v], dim=2)
        earlier = join_heads(attend(q, k, v, is_causal=not cache))
        x = x + self.dropout(self.own_out(packing.pack(earlier)))
        queries = split_heads(packing.spread(self.image_query(x)).flatten(1, 2), self.heads)  # an image's texts as one
        regions = join_heads(attend(queries, image[0], image[1]))
        x = x + self.dropout(self.image_out(packing.pack(regions)))
        return x + self.dropout(self.ffn(x)), k, v


class TransformerCaptioner(Captioner):
    """Captions that begin alike share that beginning's work."""

    def loss_of(self, ids: Tensor, encoded: Encoded, groups: Groups) -> Tensor:
        prefixes, targets = Prefixes(ids), ids[..., 1:]
        image, words = self.decoder.prepare(encoded.memory), self.read(ids[..., :-1], encoded)
        hidden, _ = self.decoder.packed(image, words, prefixes)
        evidence = None if encoded.evidence is None else encoded.evidence[prefixes.images]
        log_probs = self.log_probs(hidden[:, None], replace(encoded, evidence=evidence))
        return -log_probs.flatten().gather(0, (prefixes.rows * log_probs.shape[-1] + targets)[targets != PAD]).mean()
