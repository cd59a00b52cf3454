"""Which concepts bore on what a model said."""

from typing import TYPE_CHECKING

import torch

from fedaim.data.samples import Sample
from fedaim.features.seen import Seen

if TYPE_CHECKING:
    from fedaim.models.on_aimnet import AimNetModel

TRIED, LEAST_RISE = 8, 0.01  # of the noticed concepts; a share of the loss


def concepts_behind(model: "AimNetModel", seen: Seen, said: Sample) -> list[str]:
    """The noticed concepts whose hiding makes the model find `said` less likely, the weightiest first."""
    if not (noticed := model.noticed(seen)[0][:TRIED]):
        return []
    concepts = model.spec.concepts
    hidden = torch.tensor([len(concepts), *map(concepts.index, noticed)], device=seen.device)  # first, none
    encoded = model.encode(seen[[0] * len(hidden)], hidden=hidden)
    whole, *without = model.surprises(encoded, said)
    ranked = sorted(zip(without, noticed, strict=True), reverse=True)
    return [concept for loss, concept in ranked if loss > whole * (1 + LEAST_RISE) + 1e-6]
