"""Bilinear Attention Networks (Kim, Jun and Zhang, NeurIPS 2018)."""

import torch
from torch import Tensor, nn

from fedaim.aimnet.blocks import zeroed
from fedaim.machine.recurrent import GRU
from fedaim.models.vqa.counting import MOST, Counter
from fedaim.models.vqa.layers import answer_dropout, last_states, output_layer, relu_layer
from fedaim.settings.model import ModelSettings

GLIMPSES = 2


class BanDecoder(nn.Module):
    """Attends to pairs of a region and a word; each glimpse adds what it saw to the words."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width
        self.gru, self.word_norm = GRU(width, width, batch_first=True), nn.LayerNorm(width)
        self.region_key, self.word_key = relu_layer(width), relu_layer(width)
        self.relevance = nn.Parameter(torch.randn(GLIMPSES, 1, width) * width**-0.5)
        self.region_values = nn.ModuleList(relu_layer(width) for _ in range(GLIMPSES))
        self.word_values = nn.ModuleList(relu_layer(width) for _ in range(GLIMPSES))
        self.residuals = nn.ModuleList(nn.Linear(width, width) for _ in range(GLIMPSES))
        self.output, self.dropout = output_layer(width), answer_dropout(settings)
        self.counter: Counter | None = None

    def add_counting(self) -> None:
        """For features that have boxes."""
        self.counter = Counter()
        self.counts = nn.ModuleList(zeroed(nn.Linear(MOST + 1, self.gru.hidden_size)) for _ in range(GLIMPSES))

    def forward(self, memory: Tensor, words: Tensor, lengths: Tensor, boxes: Tensor | None) -> tuple[Tensor, Tensor]:
        """words (B, questions, T, width) > the question and the joint vector, each (B, questions, width)"""
        states = self.word_norm(self.gru(self.dropout(words).flatten(0, 1))[0])
        question, states = last_states(states, lengths), states.view(words.shape)
        is_word = (torch.arange(words.shape[2], device=words.device) < lengths[..., None])[..., None]
        keys = self.word_key(states)[:, :, None] * self.relevance  # (B, questions, glimpses, T, width)
        pairs = torch.einsum("bqgtw,bnw->bqgtn", keys, self.region_key(memory))
        pairs = pairs.masked_fill(~is_word[:, :, None], -torch.inf)
        attention = pairs.flatten(3).softmax(-1).view_as(pairs)
        counted = None if self.counter is None or boxes is None else self.counter(pairs.amax(3), boxes[:, None, None])
        regions = self.dropout(memory)
        for glimpse, residual in enumerate(self.residuals):
            seen = torch.einsum("bqtn,bnw->bqtw", attention[:, :, glimpse], self.region_values[glimpse](regions))
            joined = (seen * self.word_values[glimpse](states)).sum(2, keepdim=True)
            states = states + residual(joined)
            if counted is not None:
                states = states + self.counts[glimpse](counted[:, :, glimpse, None])
        return question, self.dropout(self.output((states * is_word).sum(2) / lengths[..., None]))
