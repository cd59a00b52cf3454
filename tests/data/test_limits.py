"""Input past each limit is refused by the real command, in a process that may not use much memory."""

import gzip
import resource
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib

import pyarrow
import pytest
from pyarrow import parquet

from fedaim.data import limits

MEMORY_CAP = 1_000_000_000


def huge_file(path):
    with path.open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)


def zip_bomb(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b"0")
        archive.filelist[0].file_size = limits.MAX_FILE_BYTES + 1


def many_parquet_rows(path):
    same = pyarrow.repeat("a.jpg", limits.MAX_ROWS + 1)
    parquet.write_table(pyarrow.table({"image": same, "caption": same}), path)


CASES = {
    "more than 1,000 MB": huge_file,
    "more than 1,000 MB of data": zip_bomb,
    "over 5,000,000 rows": many_parquet_rows,
    "over 5,000,000 lines": lambda path: path.write_text("image,caption\n" + "a,b\n" * (limits.MAX_ROWS + 1)),
    "nested": lambda path: path.write_text("[" * 1_000_000),
    "over 10,000 characters": lambda path: path.write_text("image,caption\na.jpg," + "x" * 10_001),
    "cell is too long": lambda path: path.write_text("image,caption\na.jpg," + "x" * 30_000_000),
    "over 1,000 columns": lambda path: path.write_text("image,caption" + ",x" * 1_000_000 + "\na.jpg,A dog\n"),
}


def capped(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))

    return subprocess.run([sys.executable, *map(str, arguments)], preexec_fn=cap, capture_output=True, text=True)


@pytest.mark.parametrize("message", CASES)
def test_annotations_past_a_limit(tmp_path, message):
    CASES[message](tmp_path / "big")
    ended = capped("-m", "fedaim", "score", "captions", "--references", tmp_path / "big", "--results", tmp_path / "big")
    assert ended.returncode == 1 and message in ended.stderr and "Traceback" not in ended.stderr


def chunk(body):
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))


def test_an_image_with_too_many_pixels(tmp_path):
    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 20_000, 10_001, 8, 2, 0, 0, 0))
    (tmp_path / "vast.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(b"\0" * 99)))
    code = "import sys, pathlib, fedaim.data.images.loading as i; i.load_image(pathlib.Path(sys.argv[1]))"
    assert "vast.png: has over 200 million pixels" in capped("-c", code, tmp_path / "vast.png").stderr


def zeros(megabytes, wbits):
    """A deflated stream, made without compressing it all."""
    deflater = zlib.compressobj(wbits=wbits)
    first, block = (deflater.compress(bytes(10**6)) + deflater.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + block * (megabytes - 1)


def tar_bomb(path, kind=tarfile.REGTYPE):
    entry = tarfile.TarInfo("a.png")
    entry.size, entry.type = 5 * 10**9, kind
    first = tarfile.TarInfo("first.txt").tobuf()
    path.write_bytes(gzip.compress(first + entry.tobuf()) + zeros(5000, wbits=31))


def zip_of_too_much(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.png", b"0")
        archive.filelist[0].file_size = 5 * 10**9


def parquet_bomb(path, column):
    """One stored value stands for every row."""
    rows = pyarrow.repeat(pyarrow.scalar(0, pyarrow.int32()), 1000)
    values = {
        "image": b"0" * 10**7 if column == "image" else "a.jpg",
        "caption": "x",
        "notes": "0" * 10**7 if column == "notes" else "",
    }
    table = pyarrow.table({name: pyarrow.DictionaryArray.from_arrays(rows, [value]) for name, value in values.items()})
    parquet.write_table(
        table, path, store_schema=False, compression="zstd", dictionary_pagesize_limit=10**8, write_statistics=False
    )


BOMBS = {
    "gzip": lambda path: path.write_bytes(zeros(1500, wbits=31)),
    "tar": tar_bomb,
    "tar header": lambda path: tar_bomb(path, tarfile.XHDTYPE),
    "zip": zip_of_too_much,
    "parquet images": lambda path: parquet_bomb(path, "image"),
    "parquet text": lambda path: parquet_bomb(path, "notes"),
}


@pytest.mark.parametrize("kind", BOMBS)
def test_what_expands_too_far(tmp_path, kind):
    BOMBS[kind](tmp_path / "big")
    ended = capped("-m", "fedaim", "score", "captions", "--references", tmp_path / "big", "--results", tmp_path / "big")
    message = "a header is too long" if kind == "tar header" else "over 200 times its size"
    assert ended.returncode == 1 and message in ended.stderr and "Traceback" not in ended.stderr


@pytest.mark.faults
def test_the_largest_pngs_are_checked_within_the_stated_memory(tmp_path):
    side, deflater = 14_106, zlib.compressobj(1)  # 199 million pixels, with transparency
    pixels = b"".join(deflater.compress(bytes(1 + 4 * side)) for _ in range(side)) + deflater.flush()
    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 6, 0, 0, 0))
    for name in "ab":
        (tmp_path / f"{name}.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + pixels) + chunk(b"IEND"))
    code = (
        "import pathlib, sys, benchmarks.measuring as m; from fedaim.data.images.loose import usable_images;"
        "print(len(usable_images([pathlib.Path(sys.argv[1])])), m.resident_mb(peak=True))"
    )
    count, megabytes = map(float, subprocess.check_output([sys.executable, "-c", code, tmp_path]).split())
    assert count == 2 and megabytes < 1000, megabytes
