"""What the concept map's messages give away. Usage: python -m benchmarks.leakage FEDERATION.toml

The reader sees one round's gradient, which is a sum of (input x error) over samples, and solves for the errors of
the samples that they hold. The first site's training samples are the targets, and the validation split stands for
samples that no site trained on. The test split stands for public data of the same kind.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor
from torch.nn import functional as F

from fedaim.aimnet.concept_map import ConceptMap
from fedaim.aimnet.map_learning import WEIGHT, Examples, map_step, summed_terms
from fedaim.data.federation import load_datasets
from fedaim.features.batches import Batches
from fedaim.features.extraction import Features
from fedaim.federation.parts import CONCEPT_MAP
from fedaim.models.listed_words import ListedWords
from fedaim.server.aggregation import weighted_mean
from fedaim.settings.file import load_federation

RIDGE = 0.01


def inputs_and_words(concept_map: ConceptMap, examples: Sequence[Examples]) -> tuple[Tensor, Tensor]:
    images, questions = (torch.cat([getattr(some, key) for some in examples]) for key in ("images", "questions"))
    inputs = concept_map.inputs(images.float(), questions.float() if examples[0].is_asked.all() else None)
    words = torch.cat([some.words.to_dense() for some in examples])[:, concept_map.columns]
    return inputs.double(), F.normalize(words, p=1, dim=1).double()


def read_errors(gradient: Tensor, targets: Tensor, others: Tensor, holds_all: bool) -> Tensor:
    """Each target's error, by ridge regression of the gradient on what the reader holds."""
    held = torch.cat([targets, others]) if holds_all else others
    whitened = torch.linalg.solve(held.T @ held + RIDGE * torch.eye(held.shape[1]), targets.T).T
    # By Sherman and Morrison, this is the regression on the others and the one target.
    return whitened @ gradient / (1 if holds_all else 1 + (whitened * targets).sum(1, keepdim=True))


def main(file: Path) -> None:
    plan = load_federation(file)
    datasets, features = list(load_datasets(plan).values()), Features(plan.features)
    for dataset in datasets:
        concepts = features.prepare(dataset).concepts
    trains = [Batches.of(dataset, "train", features.cache) for dataset in datasets]
    width = trains[0].take([0])[0].frames.shape[-1]
    listed, concept_map = ListedWords(concepts, width), ConceptMap(width, len(concepts), plan.model.width)
    sites = [listed.examples(train) for train in trains]

    weights = {CONCEPT_MAP + name: tensor.numpy() for name, tensor in concept_map.named_parameters()}
    terms = [summed_terms(concept_map, site, 1) for site in sites]
    for name, array in map_step(weights, weighted_mean(terms, [1] * len(terms), list(weights)), {}).items():
        np.copyto(weights[name], array)
    columns = len(concept_map.columns)
    gradients = [torch.tensor(summed_terms(concept_map, site, 1)[WEIGHT][:, :columns]).double() for site in sites]

    trained, *partners = (inputs_and_words(concept_map, site) for site in sites)
    held_out, public = (
        inputs_and_words(concept_map, listed.examples(Batches.of(datasets[0], split, features.cache)))
        for split in ("val", "test")
    )
    targets, words = (torch.cat(pair) for pair in zip(trained, held_out, strict=True))
    usual, count = concept_map(targets.float()).exp().double(), len(trained[0])
    # A site can subtract its own gradient from the sum, and has its own samples as more data of the same kind.
    views = {
        "The server, unmasked": (gradients[0], []),
        "The server, masked": (sum(gradients), []),
        "Another site": (sum(gradients[:-1]), [partners[-1][0]]),
    }
    for reader, (gradient, own) in views.items():
        for holds_all in (False, True):
            errors = read_errors(gradient, targets, torch.cat([public[0], *own]), holds_all)
            fit = F.cosine_similarity(errors, words - usual)
            auroc = mannwhitneyu(fit[:count], fit[count:]).statistic / count / (len(fit) - count)
            is_read = (words.gather(1, errors.argmax(1, keepdim=True)) > 0).double()
            print(
                f"{reader}, holding {'all these samples' if holds_all else 'one sample'}: AUROC {100 * auroc:.0f}, "
                f"a word read of {is_read[:count].mean():.0%} (held out: {is_read[count:].mean():.0%})"
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
