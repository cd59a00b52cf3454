"""A model's mean loss on some data."""

import torch

from fedaim.features.batches import Batches
from fedaim.models.seam import PREDICTION_BATCH, LocalModel


@torch.no_grad()
def mean_loss(model: LocalModel, batches: Batches) -> float:
    torch.manual_seed(0)  # a loss may draw some of an image's texts, and must draw the same each time
    model.eval()
    parts = batches.in_order(PREDICTION_BATCH)
    return sum(len(groups) * float(model.loss(seen.to(model.device), groups)) for seen, groups in parts) / len(batches)
