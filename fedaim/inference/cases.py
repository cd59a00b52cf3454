"""A site's own training cases that look most like an image. They come from its data, never from the model's folder."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedaim.data.samples import Dataset
from fedaim.errors import FedaimError
from fedaim.features.batches import Batches
from fedaim.features.cache import FeatureCache
from fedaim.features.seen import Seen
from fedaim.models.abilities import Explaining
from fedaim.models.seam import PREDICTION_BATCH, LocalModel


@dataclass
class Case:
    image: str  # inside the site's images
    likeness: float  # a cosine, from the mean training image
    texts: list[str]  # its captions, and each question with its answers


class Cases:
    def __init__(self, model: LocalModel, dataset: Dataset, cache: FeatureCache) -> None:
        if not isinstance(model, Explaining):
            raise FedaimError("This kind of model cannot compare images.")
        self._model, self._train = model, Batches.of(dataset, "train", cache)
        cache.fill(dataset)
        vectors = torch.cat([self._vectors(seen) for seen, _ in self._train.in_order(PREDICTION_BATCH)])
        self._mean = vectors.mean(0)
        self._directions = F.normalize(vectors - self._mean, dim=1)

    def like(self, seen: Seen, count: int) -> list[Case]:
        """For one image's features, the most alike first."""
        cosines = self._directions @ F.normalize(self._vectors(seen)[0] - self._mean, dim=0)
        found = []
        for place in cosines.argsort(descending=True, stable=True)[:count].tolist():
            samples = self._train.groups[place]
            texts = (f"{sample.question} {text}".strip() for sample in samples for text in sample.references)
            found.append(Case(samples[0].image, round(float(cosines[place]), 4), list(dict.fromkeys(texts))))
        return found

    def _vectors(self, seen: Seen) -> Tensor:
        return F.normalize(self._model.image_vectors(seen).float().cpu(), dim=1)
