"""Deals one data set's training samples out to many sites. Each site keeps the whole validation and test splits."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fedaim.data.annotations.columns import fold
from fedaim.data.samples import Dataset, Sample
from fedaim.data.splits import Splitter
from fedaim.errors import FedaimError, suggest
from fedaim.machine.terminal import log
from fedaim.settings.schema import PartitionSettings

Unit = list[Sample]  # what cannot be cut: a group such as a patient, or else an image
SHOWN_VALUES, OTHERS = 5, "all others"


def divide(whole: Dataset, settings: PartitionSettings, seed: int) -> list[Dataset]:
    units, generator = _units(whole), np.random.default_rng(seed)
    if len(units) < settings.sites:
        raise FedaimError(
            f"partition.sites: {settings.sites:,} sites need as many training images or groups, and there are "
            f"{len(units):,}. Lower it."
        )
    if settings.by is None:
        values, homes = [""] * len(units), generator.permutation(len(units)) % settings.sites
    else:
        value_of = _reader_of(settings.by, whole.splits["train"])
        values = [_commonest([value for sample in unit for value in value_of(sample)]) for unit in units]
        homes = _by_dirichlet(values, settings.sites, settings.alpha, generator)
    shown = [value for value, _ in Counter(values).most_common(SHOWN_VALUES)]
    images: list[set[str]] = [set() for _ in range(settings.sites)]
    holdings = [dict.fromkeys([*shown, *[OTHERS] * (len(set(values)) > len(shown))], 0) for _ in images]
    for unit, value, home in zip(units, values, homes, strict=True):
        images[home] |= (own := {sample.image for sample in unit})
        holdings[home][value if value in shown else OTHERS] += len(own)
    parts = [_part_of(whole, own, held) for own, held in zip(images, holdings, strict=True)]
    parts[0] = replace(parts[0], skipped=whole.skipped, notes=whole.notes, unnamed=whole.unnamed)  # said once
    return parts


def _units(whole: Dataset) -> list[Unit]:
    """Samples are joined by a group, by a column of patients, or by a file that is the same."""
    train = whole.of_both_tasks("train")
    splitter, parents = Splitter(train), dict[str, str]()

    def root(key: str) -> str:
        while parents.setdefault(key, key) != key:
            parents[key] = key = parents[parents[key]]
        return key

    together = [[splitter.unit(sample), *whole.contents(sample.image)] for sample in train]
    for first, *others in filter(None, [*together, *map(list, whole.groups.values())]):
        for other in others:
            parents[root(other)] = root(first)
    units = defaultdict(list)
    for sample in train:
        units[root(splitter.unit(sample))].append(sample)
    return list(units.values())


def _reader_of(column: str, samples: Sequence[Sample]) -> Callable[[Sample], Sequence[str]]:
    headers = {fold(header): header for sample in samples for header in sample.columns}
    fields: dict[str, Callable[[Sample], Sequence[str]]] = {
        "answer" if samples[0].question else "caption": lambda sample: sample.references,
        **({"question": lambda sample: [sample.question]} if samples[0].question else {}),
        **({"answer_type": lambda sample: [sample.answer_type]} if any(s.answer_type for s in samples) else {}),
    }
    if header := headers.get(fold(column)):
        return lambda sample: [sample.columns.get(header, "")]
    if read := next((read for name, read in fields.items() if fold(name) == fold(column)), None):
        return read
    known = [*fields, *headers.values()]
    raise FedaimError(f"partition.by: the training samples have no column '{column}'. {suggest(column, known)}")


def _commonest(values: Sequence[str]) -> str:
    counts = Counter(filter(None, (value.strip().casefold() for value in values)))
    return min(counts, key=lambda value: (-counts[value], value), default="(empty)")


def _by_dirichlet(values: Sequence[str], sites: int, alpha: float, generator: np.random.Generator) -> np.ndarray:
    """Each unit's site. For each value, the sites' shares of it are one draw (Yurochkin et al., ICML 2019)."""
    homes, places = np.zeros(len(values), int), defaultdict(list)
    for place, value in enumerate(values):
        places[value].append(place)
    for value in sorted(places):
        homes[places[value]] = generator.choice(sites, len(places[value]), p=generator.dirichlet([alpha] * sites))
    if len(empty := np.setdiff1d(np.arange(sites), homes)):
        log.info(
            "The draw left %d of %d sites empty. Each gets one image or group from the largest.", len(empty), sites
        )
    for site in empty:
        homes[np.flatnonzero(homes == np.bincount(homes).argmax())[-1]] = site
    return homes


def _part_of(whole: Dataset, images: set[str], holdings: dict[str, int]) -> Dataset:
    splits, also = (
        {split: [s for s in samples if split != "train" or s.image in images] for split, samples in task.items()}
        for task in (whole.splits, whole.also)
    )
    if not splits["train"]:
        raise FedaimError("partition.sites: a site would have only samples of the task under `also`. Lower it.")
    kept = images.union(whole.images("val"), whole.images("test"))
    digests = {image: digest for image, digest in whole.digests.items() if image in kept}
    files = {file for image in digests for file in whole.contents(image)}
    return replace(
        whole,
        splits=splits,
        also=also,
        digests=digests,
        lengths={image: length for image, length in whole.lengths.items() if image in kept},
        files={image: own for image, own in whole.files.items() if image in kept},
        groups={group: own for group, own in whole.groups.items() if not files.isdisjoint(own)},
        blank=whole.blank & kept,
        skipped=[],
        notes=[],
        unnamed=[],
        holdings=holdings,
    )
