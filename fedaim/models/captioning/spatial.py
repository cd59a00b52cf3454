"""The Spatial attention captioner (Lu et al., "Knowing When to Look", CVPR 2017)."""

import torch
from torch import Tensor, nn

from fedaim.aimnet.dropout import Dropout
from fedaim.machine.recurrent import LSTM
from fedaim.models.captioning.beam_search import State
from fedaim.settings.model import ModelSettings

ATTENTION_WIDTH = 48


class RegionAttention(nn.Module):
    """Additive attention. `region_key` depends on the image alone, so callers apply it once."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.region_key = nn.Linear(width, ATTENTION_WIDTH)
        self.state_key = nn.Linear(width, ATTENTION_WIDTH, bias=False)
        self.relevance = nn.Parameter(torch.randn(ATTENTION_WIDTH) * ATTENTION_WIDTH**-0.5)

    def forward(self, keys: Tensor, states: Tensor) -> Tensor:
        """keys (B, regions, ATTENTION_WIDTH), states (B, T, width) > logits (B, T, regions)"""
        # tanh(x) = 2 sigmoid(2x) - 1, which a CPU computes faster.
        keys, queries, weights = 2 * keys[:, None], 2 * self.state_key(states)[:, :, None], 2 * self.relevance[:, None]
        # One image's pairs of a word and a region stay in a CPU's cache. A batch's do not.
        parts = (
            zip(keys.split(1), queries.split(1), strict=True) if self.training and keys.is_cpu else [(keys, queries)]
        )
        logits = torch.cat([(key + query).sigmoid_() @ weights for key, query in parts])
        return logits[..., 0] - self.relevance.sum()


class AttendingLstm(nn.Module):
    """The LSTM reads a word and the mean region; its new state then chooses where to look."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width
        self.summary = nn.Sequential(nn.Linear(width, width), nn.ReLU())
        self.lstm = LSTM(2 * width, width, batch_first=True)
        self.state_norm = nn.LayerNorm(width)
        self.attention = RegionAttention(width)
        self.dropout = Dropout(settings.dropout)

    def prepare(self, memory: Tensor) -> tuple[Tensor, ...]:
        """What depends on the image alone, computed once for all its words and beams."""
        return memory, self.attention.region_key(memory), self.summary(memory.mean(1))

    def attend(self, image: tuple[Tensor, ...], words: Tensor, state: State) -> tuple[Tensor, Tensor, State]:
        """The LSTM's output and what it looked at, each (B, texts x T, width), and the state to go on from."""
        memory, keys, summary = image
        inputs = torch.cat([self.dropout(words), self.dropout(summary)[:, None, None].expand_as(words)], dim=-1)
        hidden, state = self.lstm(inputs.flatten(0, 1), tuple(part[None] for part in state) or None)
        hidden = self.state_norm(hidden).reshape(len(memory), -1, memory.shape[-1])
        return hidden, self.attention(keys, hidden).softmax(-1) @ memory, tuple(part[0] for part in state)


class SpatialDecoder(AttendingLstm):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        width = settings.width
        self.output = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))

    def forward(self, image: tuple[Tensor, ...], words: Tensor, state: State = ()) -> tuple[Tensor, State]:
        """words (B, texts, T, width) > the same shape, and the state to go on from."""
        hidden, attended, state = self.attend(image, words, state)
        return self.dropout(self.output(attended + hidden)).view(words.shape), state
