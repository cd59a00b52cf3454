"""The decoder of Neural Baby Talk (Lu et al., CVPR 2018). `pointing` turns its output into words."""

import torch
from torch import Tensor, nn

from fedaim.aimnet.dropout import Dropout
from fedaim.clients.captioning.beam_search import State
from fedaim.clients.captioning.spatial import RegionAttention
from fedaim.config import ModelSettings


class NbtDecoder(nn.Module):
    """One LSTM chooses where to look, and a second one writes and keeps a sentinel for words that need no region."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width
        self.summary = nn.Sequential(nn.Linear(width, width), nn.ReLU())
        self.attention_lstm, self.state_norm = nn.LSTM(2 * width, width, batch_first=True), nn.LayerNorm(width)
        self.attention = RegionAttention(width)
        self.language_lstm = nn.LSTMCell(2 * width, width)
        self.sentinel_gate = nn.Linear(2 * width, width)
        self.language_norm = nn.LayerNorm(width)
        self.output = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))
        self.dropout = Dropout(settings.dropout)

    def prepare(self, memory: Tensor) -> tuple[Tensor, ...]:
        return memory, self.attention.region_key(memory), self.summary(memory.mean(1))

    def forward(self, image: tuple[Tensor, ...], words: Tensor, state: State = ()) -> tuple[Tensor, State]:
        """words (B, texts, T, width) > (B, texts, T, 2 x width): the output, then the sentinel."""
        memory, keys, summary = image
        inputs = torch.cat([self.dropout(words), self.dropout(summary)[:, None, None].expand_as(words)], dim=-1)
        looking, first = self.attention_lstm(inputs.flatten(0, 1), tuple(part[None] for part in state[:2]) or None)
        looking = self.state_norm(looking)  # (B x texts, T, width)
        queries = looking.reshape(len(memory), -1, memory.shape[-1])
        attended = (self.attention(keys, queries).softmax(-1) @ memory).view_as(looking)
        hidden, cell = state[2:] or (torch.zeros_like(looking[:, 0]),) * 2
        hiddens, cells = [hidden], []
        for step_input in self.dropout(torch.cat([attended, looking], dim=-1)).unbind(1):
            hidden, cell = self.language_lstm(step_input, (hidden, cell))
            hiddens.append(hidden)
            cells.append(cell)
        before, after = torch.stack(hiddens[:-1], dim=1), torch.stack(hiddens[1:], dim=1)
        gate = self.sentinel_gate(torch.cat([words.flatten(0, 1), before], dim=-1)).sigmoid()
        output = self.dropout(self.output(self.language_norm(after) + attended + looking))
        joined = torch.cat([output, gate * torch.stack(cells, dim=1).tanh()], dim=-1)
        return joined.unflatten(0, words.shape[:2]), (first[0][0], first[1][0], hidden, cell)
