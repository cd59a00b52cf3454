"""Image features on disk: one .npy file an image, named by its content, under the extractor's key.

Files appear by rename, so any number of runs may share the cache or be killed while filling it.
"""

import io
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL.Image import Image

from fedaim.data.containers.stored import Stored
from fedaim.data.images.checks import load_checked, map_ahead, stored_order
from fedaim.data.samples import Dataset
from fedaim.machine.caches import cache_folder, check_writable
from fedaim.machine.terminal import in_batches
from fedaim.storage.files import write_atomically
from fedaim.storage.formats import FEATURE_CACHE

_BATCHES_AHEAD = 8  # enough for each of an extractor's workers to have one


class Extractor(Protocol):
    key: str  # differs whenever the features would
    batch_size: int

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
        try:
            np.load(self.path(digest), mmap_mode="r")
        except (OSError, ValueError, EOFError):
            return False
        return True

    def width(self) -> int | None:
        """Of the vectors stored so far."""
        some = (path for path in self.folder.glob("*/*.npy") if self.holds(path.stem))
        return next((np.load(path, mmap_mode="r").shape[-1] for path in some), None)

    def put(self, digest: str, features: np.ndarray) -> None:
        check_writable(self.path(digest).parent)
        buffer = io.BytesIO()
        np.save(buffer, features.astype(np.float16))
        write_atomically(self.path(digest), buffer.getvalue())

    def load(self, digests: Sequence[str]) -> np.ndarray:
        """Each file is mapped only while it is copied, so memory follows the batch, not the data set."""
        return np.stack([np.array(np.load(self.path(digest), mmap_mode="r")) for digest in digests])


class FeatureCache(FeatureStore):
    def __init__(self, extractor: Extractor) -> None:
        super().__init__(extractor.key)
        self.extractor = extractor

    def fill(self, dataset: Dataset) -> None:
        """Extract what is missing or damaged."""
        files = {digest: dataset.stored(image) for image, digest in dataset.digests.items()}
        missing = [digest for digest in files if not self.holds(digest)]
        if dataset.packed:
            missing.sort(key=lambda digest: stored_order(files[digest]))
        size = self.extractor.batch_size
        batches = (
            {digest: files[digest].fetched() for digest in missing[start : start + size]}
            for start in range(0, len(missing), size)
        )

        def store(batch: dict[str, Stored]) -> None:
            features = self.extractor.extract([load_checked(stored, digest) for digest, stored in batch.items()])
            for digest, array in zip(batch, features, strict=True):
                self.put(digest, array)

        if missing:
            store(next(batches))  # alone, as it loads the weights
        with self.extractor.workers() as pool:
            finished = map_ahead(pool, store, batches, _BATCHES_AHEAD)
            for _ in in_batches(missing[size:], size, "Extracting features"):
                next(finished)
