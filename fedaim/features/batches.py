"""Serves a split's images and samples from the feature cache, a batch at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedaim.data.reading import reading_of
from fedaim.data.samples import Dataset, Sample
from fedaim.data.splits import by_image
from fedaim.features.cache import FeatureCache
from fedaim.features.seen import Seen
from fedaim.settings.base import Split, Task

# The samples of each image in a batch.
Groups = Sequence[Sequence[Sample]]


@dataclass(frozen=True)
class Batches:
    cache: FeatureCache
    digests: Sequence[str]
    groups: Groups

    @classmethod
    def of(cls, dataset: Dataset, split: Split, cache: FeatureCache) -> "Batches":
        """A site with two tasks trains on both, and is scored on one at a time."""
        groups = by_image(dataset.of_both_tasks(split) if split == "train" else dataset.splits[split])
        return cls(cache, [dataset.key(image) for image in groups], list(groups.values()))

    @classmethod
    def joined(cls, several: Sequence["Batches"]) -> "Batches":
        digests, groups = [d for one in several for d in one.digests], [g for one in several for g in one.groups]
        return cls(several[0].cache, digests, groups)

    def __len__(self) -> int:
        return len(self.groups)

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group]

    @property
    def owners(self) -> list[str]:
        """For each image, its group, or else its content."""
        named = (next((sample.group for sample in group if sample.group), None) for group in self.groups)
        return [f"group {name}" if name else digest for name, digest in zip(named, self.digests, strict=True)]

    def spread(self, count: int) -> "Batches":
        """`count` images, evenly spaced over the split, or all if it has no more."""
        count = min(count, len(self))
        places = [i * len(self) // count for i in range(count)]
        return Batches(self.cache, [self.digests[i] for i in places], [self.groups[i] for i in places])

    def features(self) -> Seen:
        return self.cache.load(self.digests)

    def of_task(self, task: Task) -> "Batches":
        places, groups = of_task(self.groups, task)
        return Batches(self.cache, [self.digests[place] for place in places], groups)

    def stills(self) -> Tensor:
        """One frame of each image, from all along those that have several."""
        samples = (self.cache.load([digest]).frames[0] for digest in self.digests)
        return torch.stack([frames[place % len(frames)].clone() for place, frames in enumerate(samples)])

    def take(self, indices: Sequence[int]) -> tuple[Seen, Groups]:
        return self.cache.load([self.digests[i] for i in indices]), [self.groups[i] for i in indices]

    def in_order(self, size: int) -> Iterator[tuple[Seen, Groups]]:
        for start in range(0, len(self), size):
            yield self.take(range(start, min(start + size, len(self))))

    def shuffled(self, size: int, seed: int, first_step: int) -> Iterator[tuple[Seen, Groups]]:
        """Endless epochs. The batch of a step depends on nothing else, so a run can resume anywhere."""
        size = min(size, len(self))
        per_epoch = len(self) // size
        epoch, first = divmod(first_step, per_epoch)
        while True:
            order = np.random.default_rng([seed, epoch]).permutation(len(self)).tolist()
            for batch in range(first, per_epoch):
                yield self.take(order[batch * size : (batch + 1) * size])
            epoch, first = epoch + 1, 0


def of_task(groups: Groups, task: Task) -> tuple[list[int], Groups]:
    """The places of the images that have samples of this task, and those samples."""
    found = [[sample for sample in group if bool(sample.question) == reading_of(task).asks] for group in groups]
    return [place for place, group in enumerate(found) if group], [group for group in found if group]
