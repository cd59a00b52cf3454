"""Time to load 20,000 large images for the first time, again, and after one is replaced.

The files are hard links to 20 generated JPEG images, to save disk. Each path is decoded and hashed by itself.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measuring import in_fresh_process
from fedaim.data.dataset import load_dataset
from fedaim.settings.data import DataSettings

WIDTH, HEIGHT, DISTINCT = 2048, 2500, 20


def write_site(folder: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for number in range(DISTINCT + 1):
        shapes = Image.fromarray(rng.integers(30, 220, (12, 10), np.uint8)).resize((WIDTH, HEIGHT))
        grain = rng.integers(0, 8, (HEIGHT, WIDTH), np.uint8)
        Image.fromarray(np.asarray(shapes) + grain).save(folder / f"{number}.jpg", quality=90)
    names = [f"p{number // 100}/scan{number}.jpg" for number in range(count)]
    for number, name in enumerate(names):
        (folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "images" / name).hardlink_to(folder / f"{number % DISTINCT}.jpg")
    (folder / "own.jpg").write_bytes((folder / "0.jpg").read_bytes())
    (folder / "own.jpg").replace(folder / "images" / names[0])
    (folder / "q.csv").write_text("image,question,answer\n" + "".join(f"{name},Is it normal?,yes\n" for name in names))


def start(folder: str) -> tuple[float, str]:
    """CPU seconds, and the digest of the first image."""
    started = time.process_time()
    dataset = load_dataset(DataSettings(task="vqa", images=f"{folder}/images", annotations=f"{folder}/q.csv"))
    return time.process_time() - started, dataset.digests["p0/scan0.jpg"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20_000)
    count = parser.parse_args().images
    with tempfile.TemporaryDirectory() as name:
        folder, os.environ["FEDAIM_CACHE"] = Path(name), f"{name}/cache"
        write_site(folder, count)
        print(f"{count:,} images of {WIDTH} x {HEIGHT}, {(folder / '0.jpg').stat().st_size / 1e6:.1f} MB each")
        first, digest = in_fresh_process("benchmarks.second_start", "start", name)
        print(f"first start     {first:6.1f} s", flush=True)
        second, _ = in_fresh_process("benchmarks.second_start", "start", name)
        print(f"second start    {second:6.1f} s  {second / first:.2%} of the first", flush=True)
        (folder / "images/p0/scan0.jpg").write_bytes((folder / f"{DISTINCT}.jpg").read_bytes())
        third, changed = in_fresh_process("benchmarks.second_start", "start", name)
        print(f"one replaced    {third:6.1f} s  {'noticed' if changed != digest else 'NOT noticed'}")


if __name__ == "__main__":
    main()
