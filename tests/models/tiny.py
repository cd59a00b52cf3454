"""Tiny models trained on a few plain images. They run on CUDA, in bf16, where there is a GPU."""

import numpy as np
import torch

from fedaim.data.images.loading import file_digest
from fedaim.data.samples import Dataset
from fedaim.features.backbones import Backbone
from fedaim.features.batches import Batches
from fedaim.features.cache import FeatureCache
from fedaim.features.extraction import Features
from fedaim.features.regions import pack_regions
from fedaim.models.families import family_of, new_model, schedule_of
from fedaim.settings.catalog import find, names_for
from fedaim.settings.schema import Plan
from fedaim.training.trainer import Trainer
from tests.support import write_images

DOG, PERSON = (0.0, 0.5, 0.5, 1.0), (0.5, 0.0, 1.0, 0.75)


def trained_from_scratch(task):
    """Those on aimNet."""
    return [name for name in names_for(task) if find(name).on_aimnet and not find(name).is_pretrained]


class TwoObjects(Backbone):
    """A detector that finds a dog and a person in every image, with vectors that follow from its colour."""

    def __init__(self, labelled):
        super().__init__(f"two-objects-{labelled}", 6)
        self.labels = ["dog", "person"] if labelled else []

    def features(self, images):
        vectors = [np.random.default_rng(image.getpixel((0, 0))).normal(size=(3, 12)) for image in images]
        found = np.array([DOG, PERSON]), np.array([0.9, 0.8]), np.array([0, 1] if self.labels else [-1, -1])
        return torch.from_numpy(np.stack([pack_regions(rows[0], rows[1:], *found) for rows in vectors]))


def untrained(folder, member, samples, steps, regions=False, labelled=True, **model):
    """A trainer, on one image a sample."""
    write_images(folder, dict.fromkeys(sample.image for sample in samples))
    dataset = Dataset(folder, {"train": samples}, {s.image: file_digest(folder / s.image) for s in samples})
    (folder / "words.txt").write_text("dog\nred\n")
    plan = Plan(
        topology="hfl",
        rounds=1,
        features={"backbone": "pixels", "concepts": folder / "words.txt"},
        model={"width": 32, "ffn": 32, "dropout": 0, **model},
        training={"steps": steps, "learning_rate": 0.01},
    )
    features = Features(family_of(member.entry).extractor(plan, member))
    if regions or member.decoder == "nbt":
        features.backbone = TwoObjects(labelled)
        features.cache = FeatureCache(features.backbone)
    facts, batches = features.prepare(dataset), Batches.of(dataset, "train", features.cache)
    return Trainer(
        "site", plan, new_model(plan, member, batches, facts), batches, schedule_of(plan, member, len(batches))
    )


def train(*arguments, **options):
    trainer = untrained(*arguments, **options)
    trainer.run_round(1)
    return trainer.model, trainer.batches
