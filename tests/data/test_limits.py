"""Input past each limit is refused by the real command, in a process that may not use much memory."""

import resource
import struct
import subprocess
import sys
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


def test_an_image_with_too_many_pixels(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 20_000, 10_001, 8, 2, 0, 0, 0))
    (tmp_path / "vast.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(b"\0" * 99)))
    code = "import sys, pathlib, fedaim.data.images as i; i.load_image(pathlib.Path(sys.argv[1]))"
    assert "vast.png: has over 200 million pixels" in capped("-c", code, tmp_path / "vast.png").stderr
