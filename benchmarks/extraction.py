"""Filling the feature cache, in turns with plain uses of transformers and ONNX Runtime, and with an earlier commit."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoImageProcessor, AutoModel

from benchmarks.against_commit import ROOT, unpack
from fedaim.data.images.files import list_images
from fedaim.machine.devices import pick_device
from fedaim.settings.model import FeatureSettings

DEVICE = pick_device()
IMAGES, BATCH, TURNS = (1024, 32, 3) if DEVICE.type == "cuda" else (24, 4, 3)
Extract = Callable[[list[str]], np.ndarray]
# Each version of fedaim has a process of its own.
WORKER = """
import json, os, sys, tempfile
from pathlib import Path
import numpy as np
from fedaim.data.images.loading import file_digest
from fedaim.data.samples import Dataset
from fedaim.features.backbones import open_backbone
from fedaim.features.cache import FeatureCache
from fedaim.settings.model import FeatureSettings

folder, backbone = Path(sys.argv[1]), open_backbone(FeatureSettings(backbone=sys.argv[2]))
for line in sys.stdin:
    with tempfile.TemporaryDirectory() as os.environ["FEDAIM_CACHE"]:
        cache, digests = FeatureCache(backbone), {image: file_digest(folder / image) for image in json.loads(line)}
        cache.fill(Dataset(folder, {}, digests))
        loaded = cache.load(list(digests.values()))
        np.save(sys.argv[3], np.asarray(getattr(loaded, "frames", loaded)).reshape(len(digests), 37, -1))
    print(flush=True)
"""


class Tower(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(name).vision_model

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model(pixel_values=pixels)
        return output.pooler_output, output.last_hidden_state


@torch.inference_mode()
def plain_loop(folder: Path, processor: Any, tower: Callable[[Tensor], Any], chosen: list[str]) -> np.ndarray:
    parts = []
    for start in range(0, len(chosen), BATCH):
        pictures = [Image.open(folder / image).convert("RGB") for image in chosen[start : start + BATCH]]
        whole, patches = map(torch.as_tensor, tower(processor(pictures, return_tensors="pt").to(DEVICE).pixel_values))
        cells = F.adaptive_avg_pool2d(patches.mT.unflatten(2, (-1, round(patches.shape[1] ** 0.5))), 6).flatten(2).mT
        parts.append(torch.cat([whole[:, None], cells], dim=1).half().cpu().numpy())
    return np.concatenate(parts)


def onnx_towers(tower: Tower, scratch: str) -> Iterator[tuple[str, Callable[[Tensor], Any]]]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    onnxruntime.disable_telemetry_events()
    side, files = tower.model.config.image_size, {kind: f"{scratch}/{kind}.onnx" for kind in ("float32", "int8")}
    torch.onnx.export(tower, (torch.zeros(BATCH, 3, side, side),), files["float32"], input_names=["x"], dynamo=False)
    quantize_dynamic(*files.values(), op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    for kind, file in files.items():
        run = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"]).run
        yield f"ONNX Runtime, {kind}", lambda pixels, run=run: run(None, {"x": pixels.numpy()})


@contextmanager
def fedaim_in(code: Path, folder: Path, name: str, scratch: str) -> Iterator[Extract]:
    command = [sys.executable, "-c", WORKER, folder.resolve(), name, f"{scratch}/found.npy"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=code, text=True) as worker:

        def extract(chosen: list[str]) -> np.ndarray:
            print(json.dumps(chosen), file=worker.stdin, flush=True)
            assert worker.stdout.readline()
            return np.load(f"{scratch}/found.npy")

        yield extract


def report(sides: dict[str, Extract], images: list[str]) -> None:
    rates, found = {side: [] for side in sides}, {}
    for chosen in (images[:BATCH], *[images] * TURNS):  # the first turn loads the weights
        for side, extract in sides.items():
            started = time.perf_counter()
            found[side] = torch.from_numpy(extract(chosen)).float()
            rates[side].append(len(chosen) / (time.perf_counter() - started))
    print(f"{DEVICE}, {torch.get_num_threads()} threads, {len(images)} images, {TURNS} turns each")
    for side, (_, *each) in rates.items():
        cosines = F.cosine_similarity(found[side][:, 0], found["transformers"][:, 0])
        print(
            f"  {side:22} {statistics.median(each):7.2f} images/s ({min(each):.2f} to {max(each):.2f}), "
            f"cosine {cosines.mean():.4f}, at least {cosines.min():.4f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("model", nargs="?", default=FeatureSettings().backbone)
    parser.add_argument("--commit")
    parser.add_argument("--onnx", action="store_true", help="needs the bench extra")
    options = parser.parse_args()
    tower = Tower(options.model).to(DEVICE).eval()
    loop = partial(plain_loop, options.images, AutoImageProcessor.from_pretrained(options.model))
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        towers = [("transformers", tower), *(onnx_towers(tower, scratch) if options.onnx else ())]
        sides: dict[str, Extract] = {side: partial(loop, one) for side, one in towers}
        if options.commit:
            unpack(options.commit, scratch)
            sides[options.commit] = stack.enter_context(
                fedaim_in(Path(scratch), options.images, options.model, scratch)
            )
        sides["fedaim"] = stack.enter_context(fedaim_in(ROOT, options.images, options.model, scratch))
        report(sides, list_images(options.images)[:IMAGES])


if __name__ == "__main__":
    main()
