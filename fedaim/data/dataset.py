"""Loads one site's data and checks every image before any long work starts."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

from fedaim.data.boxes import read_boxes
from fedaim.data.image_folder import ImageFolder
from fedaim.data.images import UnreadableImage, file_digest, load_image
from fedaim.data.readers import Reader
from fedaim.data.samples import Dataset, Sample, Skipped
from fedaim.data.splits import by_image, complete_splits, cut, read_name_list
from fedaim.errors import FedaimError
from fedaim.machine.terminal import in_batches, log
from fedaim.settings.base import SPLITS, Split
from fedaim.settings.data import DataSettings

# A run stops when more than this many items, and more than this share of all, are skipped.
TOLERATED_SKIPS, TOLERATED_SHARE = 10, 0.05


def load_dataset(settings: DataSettings) -> Dataset:
    loader = _Loader(settings)
    sources = settings.annotations or (() if settings.train else (settings.images,))
    pool = loader.read(sources) if sources else []
    given = {split: loader.read_split(files, pool) for split in SPLITS if (files := getattr(settings, split))}
    splits = complete_splits(given, pool)
    dataset = loader.verify({split: cut(splits[split], split, settings) for split in SPLITS})
    for split in SPLITS:
        source = (getattr(settings, split) or sources or settings.train)[0]
        if not dataset.splits[split]:
            raise FedaimError(f"{source}: leaves no {split} images. Add images, or check `limit` and `shard`.")
        if split != "test" and not dataset.splits[split][0].references:
            raise FedaimError(
                f"{source}: has no {'answers' if settings.task == 'vqa' else 'captions'} for {split}. Name "
                'their column in `columns`, or list both VQA files: ["questions.json", "annotations.json"].'
            )
    for file in settings.boxes:
        dataset.splits["train"] = loader.add_boxes(file, dataset.splits["train"])
    return dataset


def load_test_set(settings: DataSettings) -> Dataset:
    """All of `settings.test`, or its test rows if it marks some as such."""
    loader = _Loader(settings)
    samples = loader.read(settings.test)
    return loader.verify({"test": [sample for sample in samples if sample.split == "test"] or samples})


def log_skipped(name: str, skipped: Sequence[Skipped]) -> None:
    if skipped:
        log.warning("%s: skipped %d: %s", name, len(skipped), _examples(skipped, TOLERATED_SKIPS))


def _examples(skipped: Sequence[Skipped], count: int) -> str:
    listed = "; ".join(f"{skip.item} {skip.reason}" for skip in skipped[:count])
    return listed + ("; ..." if len(skipped) > count else "")


class _Loader:
    def __init__(self, settings: DataSettings) -> None:
        self.folder = ImageFolder(settings.images, settings.follow_links)
        self.reader = Reader(settings.task, settings.columns, settings.encoding)
        self.missing: dict[str, None] = {}
        self.rows_read = 0

    def read(self, files: Sequence[Path]) -> list[Sample]:
        locate = self._locator(files[0])
        samples = self.reader.read(files)
        self.rows_read += sum(max(1, len(sample.references)) for sample in samples)
        if self.reader.task == "vqa" and (mute := next((s for s in samples if not s.question), None)):
            raise FedaimError(
                f"{files[0]}: has no question for id {mute.id}. Name its column in `columns`, "
                'or list both VQA files: ["questions.json", "annotations.json"].'
            )
        located = [replace(sample, image=locate(sample.image)) for sample in samples]
        if self.reader.task == "vqa":
            return located
        # "a.jpg" and "A.JPG" have turned out to be one image.
        return [
            replace(group[0], references=tuple(text for sample in group for text in sample.references))
            for group in by_image(located).values()
        ]

    def read_split(self, files: Sequence[Path], pool: list[Sample]) -> list[Sample]:
        lists = [read_name_list(file, self.reader.encoding) for file in files] if pool else [None]
        if None in lists:
            return self.read(files)
        groups, locate = by_image(pool), self._locator(files[0])
        images = dict.fromkeys(locate(name) for names in lists for name in names or ())
        self.reader.skipped += [
            Skipped(image, f"is in {files[0].name} but has no text") for image in images if image not in groups
        ]
        return [sample for image in images for sample in groups.get(image, ())]

    def add_boxes(self, file: Path, samples: list[Sample]) -> list[Sample]:
        locate = self._locator(file)
        boxes = {locate(image): found for image, found in read_boxes(file, self.reader.encoding).items()}
        if not any(sample.image in boxes for sample in samples):
            log.warning("%s: has no box in any training image.", file)
        return [replace(sample, objects=(*sample.objects, *boxes.get(sample.image, ()))) for sample in samples]

    def _locator(self, source: Path) -> Callable[[str], str]:
        @cache
        def locate(written: str) -> str:
            try:
                found = self.folder.locate(written)
            except FedaimError as error:
                raise FedaimError(f"{source}: {error}") from None
            if found is None:
                self.missing[written] = None
            return found or written

        return locate

    def verify(self, splits: dict[Split, list[Sample]]) -> Dataset:
        images = list(dict.fromkeys(sample.image for samples in splits.values() for sample in samples))
        results: list[str | Skipped] = []
        with ThreadPoolExecutor(4) as threads:
            for batch in in_batches(images, 256, "Checking images"):
                results += threads.map(self._digest, batch)
        digests = {image: d for image, d in zip(images, results, strict=True) if isinstance(d, str)}
        unusable = [result for result in results if isinstance(result, Skipped)]
        for split, samples in splits.items():
            if split != "test" or any(sample.references for sample in samples):
                blank = [sample for sample in samples if not sample.references]
                if len(blank) < len(samples):
                    unusable += [Skipped(sample.image, "has no caption or answer") for sample in blank]
                    samples = [sample for sample in samples if sample.references]
            splits[split] = [sample for sample in samples if sample.image in digests]
        self._stop_if_many(self.reader.skipped, self.rows_read + len(self.reader.skipped))
        self._stop_if_many(unusable, len(images))
        used = set(images)
        unused = [Skipped(image, "is not in the images folder") for image in self.missing if image not in used]
        return Dataset(self.folder.root, splits, digests, self.reader.skipped + unusable + unused)

    def _digest(self, image: str) -> str | Skipped:
        if image in self.missing:
            return Skipped(image, "is not in the images folder")
        try:
            digest = file_digest(self.folder.root / image)
            load_image(self.folder.root / image, at_least=16)
            return digest
        except UnreadableImage as error:
            return Skipped(image, error.reason)

    def _stop_if_many(self, skipped: list[Skipped], total: int) -> None:
        if len(skipped) > min(max(TOLERATED_SKIPS, TOLERATED_SHARE * total), total / 2):
            raise FedaimError(
                f"{self.folder.root}: {len(skipped):,} of {total:,} items cannot be used: "
                f"{_examples(skipped, 3)}. Check that `images` is the right folder, then mend or remove them."
            )
