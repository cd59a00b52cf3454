"""Image features on disk: one .npy file an image, named by its content, under the extractor's key.

Files appear by rename, so any number of runs may share the cache or be killed while filling it.
"""

import io
import re
from collections.abc import Collection, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL.Image import Image

from fedaim.data.containers.stored import Stored
from fedaim.data.images.checks import load_checked, map_ahead, stored_order
from fedaim.data.images.decoding import Wanted
from fedaim.data.images.pictures import Source, frames_in
from fedaim.data.samples import Dataset
from fedaim.errors import FedaimError
from fedaim.features.seen import Seen
from fedaim.machine.caches import cache_folder, check_writable
from fedaim.machine.terminal import in_batches, log
from fedaim.storage.files import write_atomically
from fedaim.storage.formats import FEATURE_CACHE

_BATCHES_AHEAD = 8  # enough for each of an extractor's workers to have one


class Extractor(Protocol):
    key: str  # differs whenever the features would, but for their precision
    in_int8: bool
    batch_size: int
    frames: int  # the most that it takes of one sample

    def extract(self, images: Sequence[Image]) -> np.ndarray:
        """(images, 1 + cells, width): the whole image, then the grid's cells row by row."""

    def workers(self) -> AbstractContextManager[Executor]:
        """Where `extract` may run for several batches at once."""


class FeatureStore:
    def __init__(self, key: str) -> None:
        self.folder = cache_folder() / f"features-v{FEATURE_CACHE.version}" / key

    def path(self, digest: str) -> Path:
        return self.folder / digest[:2] / f"{digest}.npy"

    def holds(self, digest: str) -> bool:
        return _is_whole(self.path(digest))

    def width(self) -> int | None:
        """Of the vectors stored so far."""
        some = (path for path in self.folder.glob("*/*.npy") if _is_whole(path))
        return next((np.load(path, mmap_mode="r").shape[-1] for path in some), None)

    def put(self, digest: str, features: np.ndarray) -> None:
        check_writable(self.path(digest).parent)
        buffer = io.BytesIO()
        np.save(buffer, features.astype(np.float16))
        write_atomically(self.path(digest), buffer.getvalue())

    def read(self, digest: str) -> np.ndarray:
        """The file is mapped only while it is copied, so memory follows the batch, not the data set."""
        return np.array(np.load(self.path(digest), mmap_mode="r"))

    def load(self, digests: Sequence[str]) -> Seen:
        return replace(Seen.of([self.read(digest) for digest in digests]), keys=tuple(digests))


class FeatureCache(FeatureStore):
    def __init__(self, extractor: Extractor) -> None:
        super().__init__(extractor.key)
        self.extractor = extractor

    def path(self, digest: str) -> Path:
        """A sample with several frames has a file for each number of them that is taken. See `Dataset.key`."""
        digest, _, length = digest.partition("-")
        if self.extractor.key.startswith("imported-"):  # those were not computed from our pixels
            digest = _digest_in(digest)
        exact = super().path(f"{digest}-{min(int(length), self.extractor.frames)}" if length else digest)
        if not self.extractor.in_int8:
            return exact
        # Exact features serve any run. Rounded ones never stand in for them.
        rounded = exact.with_stem(f"{exact.stem}+int8")
        return exact if not rounded.exists() and _is_whole(exact) else rounded

    def extract(self, sources: Sequence[Source]) -> Seen:
        """As `load` would give them, for samples that are not to be cached."""
        samples = [frames_in(source, self.extractor.frames) for source in sources]
        if cut := [sample for sample in samples if sample.length > len(sample.pictures)]:
            log.info("Of a sample's %d frames, %d evenly spaced ones are used.", cut[0].length, len(cut[0].pictures))
        return Seen.of(self._of_frames([sample.pictures for sample in samples]))

    def _of_frames(self, samples: Sequence[Sequence[Image]]) -> list[np.ndarray]:
        frames, size = [frame for sample in samples for frame in sample], self.extractor.batch_size
        rows = np.concatenate([self.extractor.extract(frames[i : i + size]) for i in range(0, len(frames), size)])
        parts = np.split(rows, np.cumsum([len(sample) for sample in samples[:-1]], dtype=int))
        return [part[0] if len(part) == 1 else part for part in parts]

    def fill(self, dataset: Dataset) -> None:
        """Extract what is missing or damaged."""
        files = {dataset.key(image): dataset.stored(image) for image in dataset.digests}
        missing = [key for key in files if not self.holds(key)]
        if dataset.packed:
            missing.sort(key=lambda key: stored_order(files[key]))
        size = max(1, self.extractor.batch_size // (self.extractor.frames if dataset.lengths else 1))
        wanted = Wanted(self.extractor.frames, view=dataset.view)
        batches = (
            {key: files[key].fetched() for key in missing[start : start + size]}
            for start in range(0, len(missing), size)
        )

        def store(batch: dict[str, Stored]) -> None:
            samples = [load_checked(at, _digest_in(key), wanted) for key, at in batch.items()]
            for key, array in zip(batch, self._of_frames(samples), strict=True):
                self.put(key, array)

        if missing:
            store(next(batches))  # alone, as it loads the weights
        with self.extractor.workers() as pool:
            finished = map_ahead(pool, store, batches, _BATCHES_AHEAD)
            for _ in in_batches(missing[size:], size, "Extracting features"):
                next(finished)


class PairedCache(FeatureCache):
    """For a model with an extractor of its own. Each keeps its own files, so sites with only the first share those."""

    def __init__(self, agreed: Extractor, own: Extractor) -> None:
        super().__init__(agreed)
        self.own = FeatureCache(own)

    def fill(self, dataset: Dataset) -> None:
        super().fill(dataset)
        self.own.fill(dataset)

    def load(self, digests: Sequence[str]) -> Seen:
        return replace(super().load(digests), own=self.own.load(digests))

    def extract(self, sources: Sequence[Source]) -> Seen:
        return replace(super().extract(sources), own=self.own.extract(sources))


def open_cache(agreed: Extractor, own: Extractor | None) -> FeatureCache:
    return PairedCache(agreed, own) if own else FeatureCache(agreed)


def remove_features(digests: Collection[str]) -> int:
    """Of every extractor, view and number of frames. Returns how many files there were."""
    starts = {digest[:2] for digest in digests}
    files = (path for start in starts for path in cache_folder().glob(f"features-v*/*/{start}/*.npy"))
    found = [path for path in files if _digest_in(path.stem) in digests]
    for path in found:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise FedaimError(
                f"{path}: holds features of a withdrawn image, and cannot be removed ({error.strerror}). "
                "Have whoever owns the cache remove it."
            ) from None
    return len(found)


def _is_whole(path: Path) -> bool:
    try:
        np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return False
    return True


def _digest_in(key: str) -> str:
    """Without the mark of a view, a precision or a number of frames."""
    return re.split("[+-]", key)[0]
