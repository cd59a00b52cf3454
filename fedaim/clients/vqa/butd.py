"""The bottom-up and top-down attention answerer (Anderson et al., CVPR 2018)."""

import torch
from torch import Tensor, nn

from fedaim.config import ModelSettings


class ButdDecoder(nn.Module):
    """A GRU reads the question, which weighs the regions; their product is classified."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width

        def layer() -> nn.Module:
            return nn.Sequential(nn.Linear(width, width), nn.ReLU())

        self.gru = nn.GRU(width, width, batch_first=True)
        self.question_norm = nn.LayerNorm(width)
        self.region_key, self.question_key = layer(), layer()
        self.relevance = nn.Parameter(torch.randn(width) * width**-0.5)
        self.image_value, self.question_value = layer(), layer()
        self.output = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))
        # An answer is one label where a caption is a dozen, so this decoder overfits sooner.
        self.dropout = nn.Dropout(1 - (1 - settings.dropout) ** 3)

    def forward(self, memory: Tensor, words: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """words (B, questions, T, width) > the question and the joint vector, each (B, questions, width)"""
        states, _ = self.gru(self.dropout(words).flatten(0, 1))
        last = states[torch.arange(len(states), device=states.device), lengths.flatten() - 1]
        question = self.question_norm(last).view(*lengths.shape, -1)
        relevance = (self.question_key(question) * self.relevance) @ self.region_key(memory).mT
        attended = relevance.softmax(-1) @ memory
        joint = self.image_value(self.dropout(attended)) * self.question_value(question)
        return question, self.dropout(self.output(joint + question))
