"""Gathers the texts of a batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

CAPTIONS_PER_STEP = 5  # of one image


def pad_texts(texts: Sequence[Sequence[Sequence[int]]], device: torch.device) -> Tensor:
    """Token ids by image and text > (B, most texts, longest), filled with PAD."""
    count = max(len(group) for group in texts)
    length = max(len(ids) for group in texts for ids in group)
    blank: list[Sequence[int]] = [[]]
    rows = [[[*ids, *[0] * (length - len(ids))] for ids in [*group, *blank * (count - len(group))]] for group in texts]
    return torch.tensor(rows, device=device)


def some_of(items: Sequence, count: int) -> Sequence:
    """At most `count`, drawn with torch's generator so that the round's seed decides."""
    return items if len(items) <= count else [items[i] for i in torch.randperm(len(items))[:count].tolist()]
