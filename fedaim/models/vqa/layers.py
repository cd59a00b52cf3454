"""Parts that the answering decoders have in common."""

import torch
from torch import Tensor, nn

from fedaim.aimnet.dropout import heavy_dropout
from fedaim.settings.model import ModelSettings


def last_states(states: Tensor, lengths: Tensor) -> Tensor:
    """(B x questions, T, width) > (B, questions, width), at each question's last word."""
    return states[torch.arange(len(states), device=states.device), lengths.flatten() - 1].view(*lengths.shape, -1)


def relu_layer(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.ReLU())


def output_layer(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))


def answer_dropout(settings: ModelSettings) -> nn.Module:
    """An answer is one label where a caption is a dozen, so these decoders overfit sooner."""
    return heavy_dropout(settings.dropout)
