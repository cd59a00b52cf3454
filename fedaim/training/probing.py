"""Which backbone suits a site's data: the validation score of one linear model on each, and the time an image.

The model is a ridge regression from the concept map's inputs to the words of a sample's references. It says the
training text whose words are nearest. That takes seconds, and ranks backbones; a whole run scores higher.
"""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from fedaim.aimnet.concept_map import ConceptMap
from fedaim.aimnet.concepts import seeded_vectors
from fedaim.data.samples import Dataset, Sample
from fedaim.data.words import split_words
from fedaim.eval.labels import Chosen
from fedaim.eval.predictions import validation_scores
from fedaim.features.backbones import Backbone, open_backbone
from fedaim.features.batches import Batches
from fedaim.features.cache import FeatureCache
from fedaim.settings.base import Split, Task
from fedaim.settings.catalog import main_metric
from fedaim.settings.model import FeatureSettings, ModelSettings

IMAGES: dict[Split, int] = {"train": 500, "val": 250}
SAMPLES_OF_AN_IMAGE, TIMED_IMAGES = 8, 8
RIDGE = 0.3


@dataclass(frozen=True)
class Probe:
    metric: str
    score: float
    seconds_an_image: float


def probe(settings: FeatureSettings, task: Task, dataset: Dataset) -> Probe:
    backbone = open_backbone(settings)
    cache = FeatureCache(backbone)
    train, validation = (_some(Batches.of(dataset, split, cache).of_task(task), most) for split, most in IMAGES.items())
    used = {sample.image for sample in (*train.samples, *validation.samples)}
    cache.fill(replace(dataset, digests={image: dataset.digests[image] for image in used}))
    seconds = _seconds_an_image(backbone, dataset)
    backbone.unload()
    scores = validation_scores(task, validation.samples, _predictions(train, validation))
    return Probe(main_metric(task), scores.values.get(main_metric(task), 0.0), seconds)


def _some(batches: Batches, images: int) -> Batches:
    spread = batches.spread(images)
    return replace(spread, groups=[group[:SAMPLES_OF_AN_IMAGE] for group in spread.groups])


def _seconds_an_image(backbone: Backbone, dataset: Dataset) -> float:
    if backbone.key.startswith("imported-"):
        return 0.0
    pictures = [dataset.open_frames(image)[0] for image in dataset.images("train")[:TIMED_IMAGES]]
    backbone.extract(pictures[:1])  # loads the weights
    started = time.perf_counter()
    backbone.extract(pictures)
    return (time.perf_counter() - started) / len(pictures)


def _predictions(train: Batches, validation: Batches) -> list[Chosen]:
    images = [_whole_images(batches) for batches in (train, validation)]
    concept_map = ConceptMap(images[0].shape[1], 1, ModelSettings().width)
    concept_map.centre.copy_(F.normalize(images[0], dim=1).mean(0))
    known, new = (
        concept_map.inputs(vectors, _questions(batches.samples, vectors.shape[1]))
        for vectors, batches in zip(images, (train, validation), strict=True)
    )
    texts = list(dict.fromkeys(text for sample in train.samples for text in sample.references))
    words, rows = _bags(texts), {text: row for row, text in enumerate(texts)}
    wanted = torch.stack([words[[rows[text] for text in sample.references]].mean(0) for sample in train.samples])
    mixing = torch.linalg.solve(known @ known.T + RIDGE * torch.eye(len(known)), known @ new.T).T
    nearness = (mixing @ (wanted - wanted.mean(0)) + wanted.mean(0)) @ words.T
    return [Chosen(texts[int(row.argmax())], dict(zip(texts, row.tolist(), strict=True))) for row in nearness]


def _whole_images(batches: Batches) -> Tensor:
    """One row for each sample."""
    vectors = torch.cat([seen.mean_frame()[:, 0].float() for seen, _ in batches.in_order(64)])
    return vectors.repeat_interleave(torch.tensor([len(group) for group in batches.groups]), dim=0)


def _questions(samples: Sequence[Sample], width: int) -> Tensor | None:
    if not samples[0].question:
        return None
    each = (seeded_vectors(split_words(sample.question) or ["?"], width).sum(0) for sample in samples)
    return F.normalize(torch.stack(list(each)), dim=1)


def _bags(texts: Sequence[str]) -> Tensor:
    """(texts, words), of length 1. Rare words count more."""
    each = [set(split_words(text.casefold())) or {text} for text in texts]
    counts = Counter(word for words in each for word in sorted(words))
    columns, bags = {word: column for column, word in enumerate(counts)}, torch.zeros(len(texts), len(counts))
    for bag, words in zip(bags, each, strict=True):
        bag[[columns[word] for word in words]] = 1
    return F.normalize(bags * (1 + len(texts) / torch.tensor(list(counts.values()))).log(), dim=1)
