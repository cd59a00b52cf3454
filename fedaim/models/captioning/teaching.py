"""What a captioning site teaches the concept predictor: each concept of each caption, from those near it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fedaim.features.batches import Groups
from fedaim.features.frames import mean_frame
from fedaim.models.reader import AimNetReader
from fedaim.models.texts import CAPTIONS_PER_STEP, some_of

# A captioner asks what comes next. A question gives a few related words in no useful order, so a share of the
# examples does too, keeping the nearest word with the first of these chances, and so on.
UNORDERED_SHARE = 0.3
KEEP_CHANCES = (0.8, 0.5, 0.3, 0.2, 0.1, 0.1)


def predictor_loss(model: AimNetReader, features: Tensor, groups: Groups) -> Tensor:
    predictor = model.shared.predictor
    assert predictor is not None
    places = [
        (image, concepts, place)
        for image, group in enumerate(groups)
        for concepts in map(model.concept_index.find_all, some_of(group[0].references, CAPTIONS_PER_STEP))
        for place in range(len(concepts))
    ]
    unordered = torch.rand(len(places)) < UNORDERED_SHARE
    kept = torch.rand(len(places), len(KEEP_CHANCES)) < torch.tensor(KEEP_CHANCES)
    contexts = [
        _around(concepts, place, keep) if is_unordered else concepts[:place][::-1]
        for (_, concepts, place), is_unordered, keep in zip(places, unordered.tolist(), kept.tolist(), strict=True)
    ]
    pairs = [(image, concepts[place]) for image, concepts, place in places]
    images, targets = torch.tensor(pairs, dtype=torch.long, device=features.device).view(-1, 2).T
    with torch.no_grad():
        features = mean_frame(features)
        scaled = model.standardise(features)
        _, evidence = model.detect(features, scaled)
    predicted = predictor(scaled[:, 0], evidence, images, predictor.padded(contexts), unordered.to(features.device))
    return F.nll_loss(predicted, targets, reduction="sum") / max(1, len(places))


def _around(concepts: Sequence[int], place: int, keep: Sequence[bool]) -> list[int]:
    reach = range(max(0, place - len(keep)), min(len(concepts), place + len(keep) + 1))
    nearest = sorted(reach, key=lambda other: abs(other - place))[1:]
    return [concepts[other] for other, is_kept in zip(nearest, keep, strict=False) if is_kept]
