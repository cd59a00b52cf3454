"""The distinct beginnings of each image's captions: all that a causal decoder has to compute.

Padding is left out, and so is the "a man" that several captions start with.
"""

import torch
from torch import Tensor

from fedaim.models.vocabulary import PAD


class Prefixes:
    def __init__(self, ids: Tensor) -> None:
        """ids (B, texts, 1 + T), from START on. A place is a position in (B, texts, T), flattened."""
        read, is_real = ids[..., :-1], ids[..., 1:] != PAD
        agree = (read[:, :, None] == read[:, None]).cummin(-1).values & is_real[:, None]  # (B, texts, texts, T)
        places = torch.arange(read.numel(), device=ids.device).view_as(read)
        first = places.gather(1, agree.byte().argmax(2))  # the same prefix, in the first text that has it
        is_first = (is_real & (first == places)).flatten()
        self.places = is_first.nonzero()[:, 0]  # of each prefix
        self.images = self.places // read[0].numel()
        self.rows = (is_first.cumsum(0) - 1).clamp(min=0)[first]  # each place's prefix; any, for padding

    def pack(self, x: Tensor) -> Tensor:
        """(B, texts, T, width) > (prefixes, width)"""
        return x.flatten(0, -2).index_select(0, self.places)

    def spread(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)


class AllPlaces:
    """The same two moves, leaving nothing out."""

    def __init__(self, shape: torch.Size) -> None:
        self.shape = shape

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, -2)

    def spread(self, x: Tensor) -> Tensor:
        return x.unflatten(0, self.shape)
