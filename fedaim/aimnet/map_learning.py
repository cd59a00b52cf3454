"""How a federation learns the concept map: each site sends sums over its patients, and the server steps along them.

A patient's term depends only on that patient and on the map, and has a length of at most 1 in each tensor. The sites'
sums add up to that of the pooled data, so the federation learns the map that pooling would.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedaim.aimnet.concept_map import ConceptMap, columns_of
from fedaim.federation.parts import CONCEPT_MAP
from fedaim.storage.checkpoints import Arrays

CLIP = 2.0  # of the summed lengths of a patient's errors
STEP, MOMENTUM = 6.0, 0.85
FAINTEST = 1e-5  # a gradient well below this length moves nothing
CENTRE, USES, WEIGHT, EFFORT = (CONCEPT_MAP + name for name in ("centre", "uses", "weight", "effort"))


@dataclass
class Examples:
    """All the samples of some patients."""

    images: Tensor  # (N, F), as `ListedWords.images` gives them
    questions: Tensor  # (N, F)
    is_asked: Tensor  # (N,), false for a caption
    words: Tensor  # (N, entries), sparse: how each sample's texts divide among the entries
    patients: Tensor  # (N,), numbered from 0. Each one's samples are together
    keeps_inputs: bool = False  # they change only with the map's centre, and take 17 kB a sample
    _kept: tuple[Tensor, Tensor] | None = None

    def inputs(self, concept_map: ConceptMap) -> Tensor:
        if self._kept and torch.equal(self._kept[0], concept_map.centre):
            return self._kept[1]
        images, questions = (part.to(concept_map.weight.device).float() for part in (self.images, self.questions))
        inputs = images.new_empty(len(images), len(concept_map.weight))
        inputs[self.is_asked] = concept_map.inputs(images[self.is_asked], questions[self.is_asked])
        inputs[~self.is_asked] = concept_map.inputs(images[~self.is_asked])
        self._kept = (concept_map.centre.clone(), inputs) if self.keeps_inputs else None
        return inputs


@dataclass(frozen=True)
class MapTeacher:
    """A site's training data as the map sees it, and the site's copy of the map."""

    concept_map: ConceptMap
    examples: Sequence[Examples]
    images: int

    def terms(self) -> Arrays:
        return summed_terms(self.concept_map, self.examples, self.images)

    @torch.no_grad()
    def load(self, weights: Arrays) -> None:
        for name, parameter in self.concept_map.named_parameters():
            parameter.copy_(torch.tensor(weights[CONCEPT_MAP + name]))


def errors_of(concept_map: ConceptMap, some: Examples) -> tuple[Tensor, Tensor]:
    """Each sample's input and error. Its gradient is their outer product."""
    inputs = some.inputs(concept_map)
    wanted = F.normalize(some.words.to(inputs.device).to_dense()[:, concept_map.columns], p=1, dim=1)
    return inputs, wanted - wanted.sum(1, keepdim=True) * concept_map(inputs).exp()


@torch.no_grad()
def summed_terms(concept_map: ConceptMap, examples: Iterable[Examples], images: int) -> Arrays:
    """For each tensor of the map, the sum of the patients' terms, over the number of images."""
    sums = {CONCEPT_MAP + name: torch.zeros_like(tensor) for name, tensor in concept_map.named_parameters()}
    columns, device = concept_map.columns, concept_map.weight.device
    for some in examples:
        words, patients = some.words.to(device).to_dense(), some.patients.to(device)
        votes = 1 / patients.bincount()[patients]  # one for each patient
        sums[CENTRE] += votes @ F.normalize(some.images.to(device).float(), dim=1)
        sums[USES] += votes @ words
        if len(columns):
            inputs, errors = errors_of(concept_map, some)
            lengths = errors.new_zeros(len(errors)).index_add_(0, patients, errors.norm(dim=1))
            sums[WEIGHT][:, : len(columns)] += inputs.T @ (errors / lengths.clamp(min=CLIP)[patients, None])
    return {name: (tensor / images).cpu().numpy() for name, tensor in sums.items()}


def map_step(weights: Arrays, mean: Arrays, moments: Arrays) -> Arrays:
    """The map after a round whose terms have this mean. The first round sets only the centre and the columns.

    There is no penalty: the few rounds keep the weights small.
    """
    patients = max(float(mean[USES].sum()), 1e-30)
    moments["rounds"] = rounds = moments.get("rounds", np.zeros(1, np.float32)) + 1
    # A running mean, so that a site that misses a round does not lose its words.
    uses = weights[USES] + (np.clip(mean[USES] / patients, 0, 1) - weights[USES]) / rounds
    centre = weights[CENTRE] if weights[USES].any() else np.clip(mean[CENTRE] / patients, -1, 1)
    weight, effort = descend(weights, mean[WEIGHT], moments, STEP)
    before, after = (columns_of(torch.tensor(shares)).numpy() for shares in (weights[USES], uses))
    moments["velocity"] = _rearranged(moments["velocity"], before, after)
    return {CENTRE: centre, USES: uses, WEIGHT: _rearranged(weight, before, after), EFFORT: effort}


def descend(weights: Arrays, gradient: np.ndarray, moments: Arrays, step: float) -> tuple[np.ndarray, np.ndarray]:
    """Nesterov's step, sized by AdaGrad. Returns the weight and the effort."""
    effort = weights[EFFORT] + np.square(gradient).sum(0).max()
    velocity = moments["velocity"] = MOMENTUM * moments.get("velocity", 0.0) + gradient
    return weights[WEIGHT] + step / (np.sqrt(effort) + FAINTEST) * (gradient + MOMENTUM * velocity), effort


def _rearranged(matrix: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Each column moves to where its entry now is. A new entry's starts at zero."""
    _, sources, places = np.intersect1d(before, after, return_indices=True)
    moved = np.zeros_like(matrix)
    moved[:, places] = matrix[:, sources]
    return moved
