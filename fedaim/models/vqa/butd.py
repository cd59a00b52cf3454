"""The bottom-up and top-down attention answerer (Anderson et al., CVPR 2018)."""

import torch
from torch import Tensor, nn

from fedaim.machine.recurrent import GRU
from fedaim.models.vqa.layers import answer_dropout, last_states, output_layer, relu_layer
from fedaim.settings.model import ModelSettings


class ButdDecoder(nn.Module):
    """A GRU reads the question, which weighs the regions; their product is classified."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width
        self.gru = GRU(width, width, batch_first=True)
        self.question_norm = nn.LayerNorm(width)
        self.region_key, self.question_key = relu_layer(width), relu_layer(width)
        self.relevance = nn.Parameter(torch.randn(width) * width**-0.5)
        self.image_value, self.question_value = relu_layer(width), relu_layer(width)
        self.output = output_layer(width)
        self.dropout = answer_dropout(settings)

    def forward(self, memory: Tensor, words: Tensor, lengths: Tensor, boxes: Tensor | None) -> tuple[Tensor, Tensor]:
        """words (B, questions, T, width) > the question and the joint vector, each (B, questions, width)"""
        states, _ = self.gru(self.dropout(words).flatten(0, 1))
        question = self.question_norm(last_states(states, lengths))
        relevance = (self.question_key(question) * self.relevance) @ self.region_key(memory).mT
        attended = relevance.softmax(-1) @ memory
        joint = self.image_value(self.dropout(attended)) * self.question_value(question)
        return question, self.dropout(self.output(joint + question))
