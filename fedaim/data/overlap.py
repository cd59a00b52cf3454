"""Counts the images that splits and sites have in common, by file content. One file in common is enough."""

from collections.abc import Mapping
from itertools import product

from fedaim.data.samples import Dataset
from fedaim.federation.overlap import Overlap
from fedaim.settings.base import SPLITS


def find_overlaps(datasets: Mapping[str, Dataset]) -> list[Overlap]:
    """Training images that are also held out, at any site, and those that two sites both train on."""
    content = {
        (name, split): {dataset.digests[image]: image for image in dataset.images(split)}
        for (name, dataset), split in product(datasets.items(), SPLITS)
    }
    trained = {
        name: {file for image in data.images("train") for file in data.contents(image)}
        for name, data in datasets.items()
    }
    overlaps = []
    for (i, trainer), (j, holder), split in product(enumerate(datasets), enumerate(datasets), SPLITS):
        if split != "train" or i < j:
            held, lists = content[holder, split], datasets[holder].files
            common = {held[digest] for digest in trained[trainer].intersection(held)}
            if lists:
                common |= {image for image in held.values() if not trained[trainer].isdisjoint(lists.get(image, ()))}
            if common:
                overlaps.append(Overlap(trainer, holder, split, len(common), len(held), min(common)))
    return overlaps
