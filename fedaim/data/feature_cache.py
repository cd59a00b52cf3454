"""Image features on disk: one .npy file an image, named by its content, under the extractor's key.

Files appear by rename, so any number of runs may share the cache or be killed while filling it.
"""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL.Image import Image

from fedaim.data.images import load_image
from fedaim.data.samples import Dataset
from fedaim.storage import cache_folder, write_atomically
from fedaim.terminal import in_batches

FORMAT = 1


class Extractor(Protocol):
    key: str  # differs whenever the features would
    batch_size: int

    def extract(self, images: Sequence[Image]) -> np.ndarray:
        """(images, 1 + cells, width): the whole image, then the grid's cells row by row."""


class FeatureCache:
    def __init__(self, extractor: Extractor) -> None:
        self.extractor = extractor
        self.folder = cache_folder() / f"features-v{FORMAT}" / extractor.key

    def path(self, digest: str) -> Path:
        return self.folder / digest[:2] / f"{digest}.npy"

    def holds(self, digest: str) -> bool:
        try:
            np.load(self.path(digest), mmap_mode="r")
        except (OSError, ValueError, EOFError):
            return False
        return True

    def fill(self, dataset: Dataset) -> None:
        """Extract what is missing or damaged."""
        files = {digest: dataset.folder / image for image, digest in dataset.digests.items()}
        missing = [digest for digest in files if not self.holds(digest)]
        for digests in in_batches(missing, self.extractor.batch_size, "Extracting features"):
            features = self.extractor.extract([load_image(files[digest]) for digest in digests])
            for digest, array in zip(digests, features, strict=True):
                self.put(digest, array)

    def put(self, digest: str, features: np.ndarray) -> None:
        buffer = io.BytesIO()
        np.save(buffer, features.astype(np.float16))
        write_atomically(self.path(digest), buffer.getvalue())

    def load(self, digests: Sequence[str]) -> np.ndarray:
        """Each file is mapped only while it is copied, so memory follows the batch, not the data set."""
        return np.stack([np.array(np.load(self.path(digest), mmap_mode="r")) for digest in digests])
