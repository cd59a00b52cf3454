"""Lists and reads zip and tar archives, and compressed files, in place. Nothing is unpacked to disk."""

import bz2
import gzip
import io
import lzma
import os
import posixpath
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from fedaim.data.containers.stored import Stored, TooLarge, check_expansion, stamp, why
from fedaim.data.limits import MAX_ARCHIVE_FILES
from fedaim.errors import FedaimError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
ZIP_MAGIC = b"PK\x03\x04"
# zipfile raises RuntimeError for a password, and NotImplementedError, which is one too, for an unknown method.
DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[..., Any]] = {
    (b"\x1f\x8b",): gzip.open,
    (b"BZh",): bz2.open,
    (b"\xfd7zXZ\0",): lzma.open,
}
_LONGEST_TAR_HEADER = 1_000_000
_reading = threading.Lock()  # open archives are shared, and each has one position


def decompressor(head: bytes) -> Callable[..., IO[bytes]] | None:
    return next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None)


def _open_unpacked(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        return (decompressor(file.read(6)) or open)(path, "rb")


def is_archive(path: Path) -> bool:
    """Told by content. An Excel workbook is a zip file too, but is no archive."""
    if not path.is_file():
        return False
    try:
        with _open_unpacked(path) as file:
            head = file.read(tarfile.BLOCKSIZE)
        if head.startswith(ZIP_MAGIC):
            return not any(name.startswith("xl/") for name in _zip(*_identity(path)).namelist())
    except DAMAGE:
        return path.name.lower().endswith(ARCHIVE_SUFFIXES)
    return head[257:262] == b"ustar"


def _identity(path: Path) -> tuple[Path, object]:
    """A file that changed, or a forked process, must not use a handle from before."""
    return path, (stamp(path), os.getpid())


@lru_cache(maxsize=4)
def _zip(path: Path, _: object) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


class _Stream:
    """Closes its file when the cache lets it go."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def __del__(self) -> None:
        self.file.close()


@lru_cache(maxsize=4)
def _tar(path: Path, _: object) -> _Stream:
    return _Stream(_open_unpacked(path))


@dataclass(frozen=True, slots=True)
class InZip(Stored):
    def open(self, limit: int) -> IO[bytes]:
        try:
            with _reading:
                archive = _zip(*_identity(self.path))
                entry = archive.filelist[self.position]
                if entry.file_size > limit:
                    raise TooLarge
                if entry.flag_bits & 1:
                    raise OSError("it is protected by a password")
                with archive.open(entry) as file:
                    return io.BytesIO(file.read(entry.file_size + 1))  # no further, whatever the stream holds
        except OSError:
            raise
        except (*DAMAGE, IndexError) as error:
            raise OSError(str(error)) from None


@dataclass(frozen=True, slots=True)
class InTar(Stored):
    size: int = 0

    def open(self, limit: int) -> IO[bytes]:
        if self.size > limit:
            raise TooLarge
        try:
            with _reading:
                file = _tar(*_identity(self.path)).file
                file.seek(self.position)
                return io.BytesIO(file.read(self.size))
        except DAMAGE as error:
            raise OSError(why(error)) from None


def archive_files(path: Path) -> dict[str, Stored]:
    """By POSIX path, in stored order, hidden files aside. Do not change the result."""
    return _archive_files(*_identity(path))


@lru_cache(maxsize=4)
def _archive_files(path: Path, identity: object) -> dict[str, Stored]:
    files: dict[str, Stored] = {}
    try:
        with path.open("rb") as file:
            is_zip = file.read(4) == ZIP_MAGIC
        for count, stored in enumerate(_zip_files(path, identity) if is_zip else _tar_files(path)):
            if count >= MAX_ARCHIVE_FILES:
                raise FedaimError(f"{path}: holds over {MAX_ARCHIVE_FILES:,} files. Split it and list the parts.")
            if stored.member in files:
                raise FedaimError(f"{path}: holds two files named '{stored.member}'. Pack it again with one.")
            if not any(is_hidden(part) for part in stored.member.split("/")):
                files[stored.member] = stored
    except DAMAGE as error:
        raise FedaimError(f"{path}: is not a readable zip or tar archive ({why(error)}). Copy it again.") from None
    return files


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def _inside(path: Path, written: str) -> str:
    name = posixpath.normpath(written.replace("\\", "/"))
    if name.split("/")[0] in ("", "..") or PureWindowsPath(name).is_absolute():
        raise FedaimError(f"{path}: the path '{written[:200]}' leads out of the archive. Pack it with relative paths.")
    return name


def _zip_files(path: Path, identity: object) -> Iterator[Stored]:
    entries = _zip(path, identity).filelist
    check_expansion(path, path.stat().st_size, sum(entry.file_size for entry in entries))
    for position, entry in enumerate(entries):
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile unpacks the rest unbounded
            raise FedaimError(f"{path}: uses an unusual compression method. Unpack it, or zip it again with Deflate.")
        name = _inside(path, _zip_name(entry))
        if not entry.filename.endswith(("/", "\\")):
            yield InZip(path, name, position)


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS writes names in UTF-8 without saying so, and zipfile then reads them as code page 437."""
    try:
        return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename


class _Headers:
    """A tar stream for listing. tarfile reads a long name or an extended header whole, however long it says it is."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path, self._packed_size = file, path, path.stat().st_size
        self.tell = file.tell

    def read(self, count: int) -> bytes:
        if not 0 <= count <= _LONGEST_TAR_HEADER:
            raise tarfile.ReadError("a header is too long")
        check_expansion(self._path, self._packed_size, self.tell())
        return self._file.read(count)

    def seek(self, position: int) -> int:
        check_expansion(self._path, self._packed_size, position)
        if position < self.tell():
            raise tarfile.ReadError("a size is negative")
        return self._file.seek(position)


def _tar_files(path: Path) -> Iterator[Stored]:
    places: dict[str, tuple[int, int]] = {}
    links: dict[str, str] = {}
    with _open_unpacked(path) as file:
        archive: Any = tarfile.TarFile(fileobj=_Headers(file, path))  # type: ignore[arg-type]
        while entry := archive.next():
            archive.members.clear()
            name = _inside(path, entry.name)
            if entry.issym() or entry.islnk():
                start = posixpath.dirname(name) if entry.issym() else ""
                links[name] = _inside(path, posixpath.join(start, entry.linkname))
            elif entry.issparse():
                raise tarfile.ReadError(f"'{name}' is stored as a sparse file")
            elif entry.isfile():
                places[name] = entry.offset_data, entry.size
                yield InTar(path, name, *places[name])
        # tarfile takes a cut or damaged header for the end. A whole archive ends with blocks of zeros.
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is cut short or damaged")
    yield from (InTar(path, name, *places[target]) for name, target in links.items() if target in places)
