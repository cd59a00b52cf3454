"""Time and memory to read and check images inside archives and Parquet files, beside the same files in a folder."""

import argparse
import io
import os
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow
from PIL import Image
from pyarrow import parquet

from benchmarks.measuring import in_fresh_process, reset_peak, resident_mb
from fedaim.data.dataset import load_dataset
from fedaim.settings.data import DataSettings

SOURCES = ("folder", "data.tar", "data.tar.gz", "data.zip", "groups-of-100.parquet", "one-group.parquet")


def pairs(count: int) -> Iterator[tuple[str, bytes, str]]:
    """About 100 kB an image. Bytes after a JPEG's end make each one a different file."""
    content = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (340, 340, 3), np.uint8)).save(
        content, "JPEG", quality=90
    )
    for number in range(count):
        yield f"{number:06}", content.getvalue() + str(number).encode(), f"A picture of noise, number {number}."


def files(count: int) -> Iterator[tuple[str, bytes]]:
    for key, image, caption in pairs(count):
        yield from ((f"{key}.jpg", image), (f"{key}.txt", caption.encode()))


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        rows = [{"image": {"bytes": image, "path": f"{key}.jpg"}, "text": text} for key, image, text in pairs(count)]
        parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=100 if "100" in path.name else None)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files(count):
                archive.writestr(name, content)
    elif path.suffix:
        with tarfile.open(path, "w:gz", compresslevel=1) if path.suffix == ".gz" else tarfile.open(path, "w") as tar:
            for name, content in files(count):
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))
    else:
        path.mkdir()
        for name, content in files(count):
            (path / name).write_bytes(content)


def load(path: str) -> tuple[int, float, float]:
    """Images, CPU seconds, and the megabytes that loading adds at its peak."""
    reset_peak()
    before, started = resident_mb(), time.process_time()
    dataset = load_dataset(DataSettings(task="captioning", images=path))
    return len(dataset.digests), time.process_time() - started, resident_mb(peak=True) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1000, help="in the smaller set")
    parser.add_argument("--only", choices=SOURCES, nargs="+", default=SOURCES)
    options = parser.parse_args()
    for source in options.only:
        for count in (options.images, 10 * options.images):
            with tempfile.TemporaryDirectory() as folder:
                os.environ["FEDAIM_CACHE"] = f"{folder}/cache"
                write(Path(folder, source), count)
                images, seconds, memory = in_fresh_process("benchmarks.streaming", "load", f"{folder}/{source}")
                print(f"{source:22} {images:7,} images {seconds:6.1f} s {memory:6.0f} MB", flush=True)


if __name__ == "__main__":
    main()
