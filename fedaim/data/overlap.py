"""Counts the images that splits and sites have in common, by file content."""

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
    overlaps = []
    for (i, trainer), (j, holder), split in product(enumerate(datasets), enumerate(datasets), SPLITS):
        held = content[holder, split]
        if (split != "train" or i < j) and (common := content[trainer, "train"].keys() & held.keys()):
            example = min(held[digest] for digest in common)
            overlaps.append(Overlap(trainer, holder, split, len(common), len(held), example))
    return overlaps
