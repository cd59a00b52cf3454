import torch
from torch import nn


class GruCaptioner(nn.Module):
    def __init__(self, settings):  # has width, heads and dropout
        super().__init__()
        self.gru = nn.GRU(settings.width, settings.width, batch_first=True)
        self.norm = nn.LayerNorm(settings.width)

    def prepare(self, memory):
        """memory (images, 36, width) > a tuple of tensors, each with a row an image."""
        return (memory.mean(1),)

    def forward(self, image, words, state):
        """words (images, texts, length, width) > an output of that shape, and the state to go on from.

        A state is a tuple of tensors with images x texts rows. It is empty before the first word.
        """
        inputs = (words + image[0][:, None, None]).flatten(0, 1)
        hidden, last = self.gru(inputs, state[0][None] if state else None)
        return self.norm(hidden).view(words.shape), (last[0],)


class MeanAnswerer(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.join = nn.Sequential(nn.Linear(settings.width, settings.width), nn.LayerNorm(settings.width))

    def forward(self, memory, words, lengths, boxes):
        """words (images, questions, length, width), lengths (images, questions), boxes (images, 36, 4) or None.

        Returns the question's vector and the vector to classify, each (images, questions, width).
        """
        is_word = torch.arange(words.shape[2], device=words.device) < lengths[..., None]
        question = (words * is_word[..., None]).sum(2) / lengths[..., None]
        return question, self.join(question * memory.mean(1, keepdim=True))
