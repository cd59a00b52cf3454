"""The decoder of Neural Baby Talk (Lu et al., CVPR 2018). `pointing` turns its output into words."""

import torch
from torch import Tensor, nn

from fedaim.models.captioning.beam_search import State
from fedaim.models.captioning.captioner import AttendingLstm
from fedaim.settings.model import ModelSettings


class NbtDecoder(AttendingLstm):
    """One LSTM chooses where to look, and a second one writes and keeps a sentinel for words that need no region."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        width = settings.width
        self.language_lstm = nn.LSTMCell(2 * width, width)
        self.sentinel_gate = nn.Linear(2 * width, width)
        self.language_norm = nn.LayerNorm(width)
        self.output = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))

    def forward(self, image: tuple[Tensor, ...], words: Tensor, state: State = ()) -> tuple[Tensor, State]:
        """words (B, texts, T, width) > (B, texts, T, 2 x width): the output, then the sentinel."""
        looking, attended, first = self.attend(image, words, state[:2])
        looking, attended = (part.view(-1, *words.shape[2:]) for part in (looking, attended))  # (B x texts, T, width)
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
        return joined.unflatten(0, words.shape[:2]), (*first, hidden, cell)
