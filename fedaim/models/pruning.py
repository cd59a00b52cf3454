"""A trained model without the texts that only one group had, and without their rows of weights."""

from collections.abc import Mapping
from typing import Any

import torch

from fedaim.features.batches import Batches
from fedaim.models.common_texts import cohorts_of
from fedaim.models.families import family_of
from fedaim.models.seam import Family, LocalModel
from fedaim.settings import catalog


def common_description(model: LocalModel, decoder: str, train: Batches) -> dict[str, Any] | None:
    return _family(decoder).common_description(model.description(), cohorts_of(train))


def pruned(model: LocalModel, decoder: str, description: Mapping[str, Any]) -> LocalModel:
    """`model` itself if it lacks nothing."""
    if description == model.description():
        return model
    with torch.random.fork_rng(devices=[]):
        smaller = _family(decoder).rebuild(description, "the model for export")
    old_rows, rows, has = model.row_names(), smaller.row_names(), smaller.weights().keys()
    # What an earlier release consulted is built only as its weights load.
    weights = {name: array for name, array in model.weights().items() if name in has or "advice." in name}
    for name in weights.keys() & rows.keys():
        places = {text: place for place, text in enumerate(old_rows[name])}
        weights[name] = weights[name][[places[text] for text in rows[name]]]
    smaller.load_weights(weights)
    return smaller.to(model.device).eval()


def _family(decoder: str) -> Family:
    entry = catalog.find(decoder)
    assert entry
    return family_of(entry)
