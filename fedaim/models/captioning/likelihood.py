"""How likely a decoder finds a caption, whoever chose it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fedaim.models.texts import pad_texts
from fedaim.models.vocabulary import PAD

if TYPE_CHECKING:
    from fedaim.models.captioning.captioner import Captioner

IMAGES_AT_ONCE = 16  # each takes its caption's length times the vocabulary in memory


def with_likelihoods(model: "Captioner", features: Tensor, captions: Sequence[str]) -> list[dict[str, float]]:
    """Each caption with the geometric mean of its words' probabilities."""
    found: list[float] = []
    for rows in torch.arange(len(captions)).split(IMAGES_AT_ONCE):
        encoded = model.encode(features[rows])
        ids = pad_texts([[model.bracket(captions[row])] for row in rows.tolist()], features.device)
        targets = ids[:, 0, 1:]
        each = model.log_probs(model.follow(ids, encoded), encoded).gather(2, targets[..., None])[..., 0]
        found += (each.masked_fill(targets == PAD, 0).sum(1) / (targets != PAD).sum(1)).exp().tolist()
    return [{caption: likelihood} for caption, likelihood in zip(captions, found, strict=True)]
