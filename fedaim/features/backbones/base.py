"""What all backbones have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, new
from torch import Tensor
from torch.nn import functional as F

from fedaim.machine.devices import pick_device
from fedaim.machine.products import fast_products

MAX_WORKERS = 8
WORD_PROMPT = "a photo of {}"


class Backbone(ABC):
    source: Any = None  # where its weights come from, if it has any
    has_text_side = False
    in_int8 = False  # then its features are within a cosine of 0.99 of the exact ones, and have the same key
    frames = 1  # the most that it takes of one sample
    labels: list[str] | None = None  # a detector's classes; its features are laid out as in `features.regions`

    def __init__(self, weights_id: str, grid: int) -> None:
        self.grid = grid
        self.key = f"{weights_id}-{grid}x{grid}"
        self.device = pick_device()
        # On a CPU, small batches stay in cache and are no slower.
        self.batch_size = 32 if self.device.type == "cuda" else 4

    @torch.no_grad()
    @fast_products()
    def extract(self, images: Sequence[Image]) -> np.ndarray:
        """(images, 1 + grid * grid, width) in float16, exactly as the cache would hand it back."""
        return self.features(images).half().cpu().numpy()

    @contextmanager
    def workers(self) -> Iterator[Executor]:
        """Threads that each take whole batches. They never wait for one another, as threads that share a layer do."""
        threads = torch.get_num_threads()
        count = min(threads, MAX_WORKERS)
        pool = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(threads // count,))
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)

    @abstractmethod
    def features(self, images: Sequence[Image]) -> Tensor: ...

    def embed_words(self, words: Sequence[str]) -> np.ndarray:
        """(words, width), in the space of the whole-image vector. One batch. Needs `has_text_side`."""
        raise NotImplementedError

    def try_out(self) -> None:
        """Raise now what loading it would raise later."""
        self.extract([new("RGB", (64, 64))])
        if self.has_text_side:
            self.embed_words(["word"])
        self.unload()

    def copy_to(self, models: Path) -> Path | None:
        """Put its weights in a folder of carried models, and return their own folder there."""
        return self.source.copy_to(models) if self.source else None

    def unload(self) -> None:
        """Give the weights' memory back; they load again if needed."""
        self.__dict__.pop("model", None)

    def pool(self, feature_map: Tensor) -> Tensor:
        """(B, C, H, W) > (B, 1 + grid * grid, C)"""
        cells = F.adaptive_avg_pool2d(feature_map, self.grid).flatten(2)
        return torch.cat([feature_map.mean((2, 3))[..., None], cells], dim=2).mT
