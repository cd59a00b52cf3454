"""A site's own training cases that look most like an image. They come from its data, never from the model's folder."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedaim.data.samples import Dataset
from fedaim.errors import FedaimError
from fedaim.features.batches import Batches
from fedaim.features.cache import FeatureCache
from fedaim.models.seam import PREDICTION_BATCH, LocalModel


@dataclass
class Case:
    image: str  # inside the site's images
    likeness: float  # a cosine, from the mean training image
    texts: list[str]  # its captions, and each question with its answers


class Cases:
    def __init__(self, model: LocalModel, dataset: Dataset, cache: FeatureCache) -> None:
        self._model, self._train = model, Batches.of(dataset, "train", cache)
        cache.fill(dataset)
        vectors = torch.cat([self._vectors(features) for features, _ in self._train.in_order(PREDICTION_BATCH)])
        self._mean = vectors.mean(0)
        self._directions = F.normalize(vectors - self._mean, dim=1)

    def like(self, features: Tensor, count: int) -> list[Case]:
        """For one image's features, the most alike first."""
        cosines = self._directions @ F.normalize(self._vectors(features[None])[0] - self._mean, dim=0)
        found = []
        for place in cosines.argsort(descending=True, stable=True)[:count].tolist():
            samples = self._train.groups[place]
            texts = (f"{sample.question} {text}".strip() for sample in samples for text in sample.references)
            found.append(Case(samples[0].image, round(float(cosines[place]), 4), list(dict.fromkeys(texts))))
        return found

    def _vectors(self, features: Tensor) -> Tensor:
        if (vectors := self._model.image_vectors(features)) is None:
            raise FedaimError("This kind of model cannot compare images.")
        return F.normalize(vectors.float().cpu(), dim=1)
