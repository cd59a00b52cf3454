"""Filling the feature cache beside a plain transformers loop. Usage: python -m benchmarks.extraction IMAGES [MODEL]"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F
from transformers import AutoImageProcessor, AutoModel

from fedaim.data.images.files import list_images
from fedaim.data.images.loading import file_digest
from fedaim.data.samples import Dataset
from fedaim.features.backbones import open_backbone
from fedaim.features.cache import FeatureCache
from fedaim.machine.devices import pick_device
from fedaim.settings.model import FeatureSettings

DEVICE = pick_device()
IMAGES, TURNS = (1024, 3) if DEVICE.type == "cuda" else (64, 3)
PLAIN_BATCH = 32


def main(folder: Path, name: str) -> None:
    images = list_images(folder)[:IMAGES]
    dataset = Dataset(folder, {}, {image: file_digest(folder / image) for image in images})
    processor, tower = AutoImageProcessor.from_pretrained(name), AutoModel.from_pretrained(name).vision_model.to(DEVICE)
    backbone = open_backbone(FeatureSettings(backbone=name))

    @torch.inference_mode()
    def plain(chosen: list[str]) -> np.ndarray:
        parts = []
        for start in range(0, len(chosen), PLAIN_BATCH):
            pictures = [Image.open(folder / image).convert("RGB") for image in chosen[start : start + PLAIN_BATCH]]
            output = tower(**processor(pictures, return_tensors="pt").to(DEVICE))
            patches = output.last_hidden_state.mT
            cells = F.adaptive_avg_pool2d(patches.unflatten(2, (-1, round(patches.shape[2] ** 0.5))), 6).flatten(2).mT
            parts.append(torch.cat([output.pooler_output[:, None], cells], dim=1).half().cpu().numpy())
        return np.concatenate(parts)

    def ours(chosen: list[str]) -> np.ndarray:
        with tempfile.TemporaryDirectory() as os.environ["FEDAIM_CACHE"]:
            cache, digests = FeatureCache(backbone), {image: dataset.digests[image] for image in chosen}
            cache.fill(Dataset(folder, {}, digests))
            return cache.load(list(digests.values())).mean_frame().numpy()

    rates: dict[str, list[float]] = {"plain loop": [], "fedaim": []}
    found = {}
    for chosen in (images[:4], *[images] * TURNS):  # the first turn loads the weights
        for side, extract in zip(rates, (plain, ours), strict=True):
            started = time.perf_counter()
            found[side] = extract(chosen).astype(np.float32)
            rates[side].append(len(chosen) / (time.perf_counter() - started))
    print(f"{DEVICE}, {torch.get_num_threads()} threads, {len(images)} images, {TURNS} turns each")
    for side, (_, *each) in rates.items():
        print(f"  {side:11} {statistics.median(each):7.2f} images/s ({min(each):.2f} to {max(each):.2f})")
    error = np.linalg.norm(found["fedaim"] - found["plain loop"]) / np.linalg.norm(found["plain loop"])
    print(f"  relative difference of the features: {error:.1e}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else FeatureSettings().backbone)
