"""How the concept map is learnt under `privacy.epsilon`. `clients.privacy` adds the noise, and states the guarantee.

A site's message is a sum over its groups. A group's term depends only on that group's samples and on the map, and
is no longer than UNIT over all tensors together, whatever map the server sends. Nothing is divided by a site's size.

While the map has no columns, the terms are counts, from which the server picks the words that stand out of the noise.
From then on they are gradients.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedaim.aimnet.concept_map import ConceptMap, columns_of
from fedaim.aimnet.map_learning import CENTRE, EFFORT, USES, WEIGHT, Examples, descend, errors_of
from fedaim.federation.parts import CONCEPT_MAP
from fedaim.storage.checkpoints import Arrays

UNIT = 2.0**-12  # so that a sum and its noise fit the range of a masked number
LARGEST = 0.25  # of any number, before the noise. Cutting to a range moves no two sums further apart
COUNT_SHARES = {USES: 0.6**0.5, CENTRE: 0.39**0.5, EFFORT: 0.01**0.5}  # their squares add up to 1
CLIP = 0.2  # of a group's gradient
STANDS_OUT = 3.0  # deviations of the noise. A word let in by chance costs less than one left out
STEP = 12.0
GRAM_SAMPLES = 200  # for a group with more, forming its gradient is quicker than its Gram matrices


@torch.no_grad()
def bounded_terms(concept_map: ConceptMap, examples: Iterable[Examples]) -> Arrays:
    sums = {CONCEPT_MAP + name: torch.zeros_like(tensor) for name, tensor in concept_map.named_parameters()}
    columns, device = len(concept_map.columns), concept_map.weight.device
    for some in examples:
        patients = some.patients.to(device)
        if columns:
            inputs, errors = (_finite(part) for part in errors_of(concept_map, some))
            sizes = patients.bincount().tolist()
            lengths = torch.stack(list(map(_gradient_length, inputs.split(sizes), errors.split(sizes))))
            sums[WEIGHT][:, :columns] += inputs.T @ (errors / lengths.clamp(min=CLIP)[patients, None])
        else:
            images, words = F.normalize(some.images.to(device).float(), dim=1), some.words.to(device).to_dense()
            for name, rows in ((CENTRE, images), (USES, words), (EFFORT, torch.ones_like(images[:, :1]))):
                by_patient = rows.new_zeros(int(patients[-1]) + 1, rows.shape[1]).index_add_(0, patients, _finite(rows))
                sums[name] += COUNT_SHARES[name] * F.normalize(by_patient, dim=1).sum(0)
    return {name: (UNIT * tensor).clamp(-LARGEST, LARGEST).cpu().numpy() for name, tensor in sums.items()}


def _finite(rows: Tensor) -> Tensor:
    """One group's NaN would show in the sum, whatever the noise."""
    return rows.nan_to_num(0, 0, 0)


def _gradient_length(inputs: Tensor, errors: Tensor) -> Tensor:
    inputs, errors = inputs.double(), errors.double()
    if len(inputs) > GRAM_SAMPLES:
        return (inputs.T @ errors).norm().float()
    return ((inputs @ inputs.T) * (errors @ errors.T)).sum().clamp(min=0).sqrt().float()


def private_step(weights: Arrays, mean: Arrays, moments: Arrays) -> Arrays:
    """At the server, on the noised mean."""
    if columns := len(columns_of(torch.tensor(weights[USES]))):
        gradient = mean[WEIGHT] * (np.arange(mean[WEIGHT].shape[1]) < columns)
        weight, effort = descend(weights, gradient / np.float32(UNIT), moments, STEP)
        return weights | {WEIGHT: weight, EFFORT: effort}
    for name, share in COUNT_SHARES.items():  # if nothing stands out yet, the next round counts again
        moments[name] = moments.get(name, 0.0) + mean[name] / np.float32(share)
    counts = moments[USES]
    noise = np.sqrt(np.square(counts.clip(max=0)).sum() / max(1, (counts < 0).sum()))  # a true count is never below 0
    common = counts * (counts > STANDS_OUT * noise)
    if np.count_nonzero(common) < 2:
        return weights
    centre = moments[CENTRE] / max(float(moments[EFFORT][0]), float(np.linalg.norm(moments[CENTRE])))
    return weights | {USES: common / common.sum(), CENTRE: centre}
