"""Where a file's bytes are: on disk by themselves, or packed inside another file."""

import io
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fedaim.data.limits import ALWAYS_UNPACKED_BYTES, MAX_EXPANSION, MAX_IMAGE_BYTES
from fedaim.errors import FedaimError


@dataclass(frozen=True, slots=True)
class Stored(ABC):
    path: Path  # the file on disk
    member: str = ""  # the place inside it
    position: int = 0  # members are quickest to read in this order

    @property
    def label(self) -> Path:
        """What messages call it."""
        return self.path / self.member

    @abstractmethod
    def open(self, limit: int) -> IO[bytes]:
        """Raises OSError for every fault, and TooLarge for more than `limit` bytes."""

    def fetched(self) -> "Stored":
        """Read now, in the caller's order, so that another thread can use the bytes later."""
        try:
            with self.open(MAX_IMAGE_BYTES) as file:
                return InMemory(self.path, self.member, self.position, file.read())
        except OSError:
            return self  # it fails again where the fault is handled


class TooLarge(OSError):
    pass


@dataclass(frozen=True, slots=True)
class OnDisk(Stored):
    def open(self, limit: int) -> IO[bytes]:
        if self.path.stat().st_size > limit:
            raise TooLarge
        if not self.path.is_file():  # opening a named pipe would wait for ever
            raise OSError("it is not a file")
        return self.path.open("rb")

    def fetched(self) -> Stored:
        return self


@dataclass(frozen=True, slots=True)
class InMemory(Stored):
    content: bytes = b""

    def open(self, limit: int) -> IO[bytes]:
        if len(self.content) > limit:
            raise TooLarge
        return io.BytesIO(self.content)


def stamp(path: Path) -> tuple[int, int, int, int]:
    """Differs once a file is written or replaced, even if its size and modification time are put back."""
    facts = path.stat()
    return facts.st_size, facts.st_ino, facts.st_mtime_ns, facts.st_ctime_ns


def most_unpacked(packed_size: int) -> int:
    return max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * packed_size)


def check_expansion(label: Path, packed_size: int, unpacked_size: int) -> None:
    if unpacked_size > most_unpacked(packed_size):
        raise FedaimError(
            f"{label}: unpacks to over {ALWAYS_UNPACKED_BYTES // 10**6} MB and over {MAX_EXPANSION} times its size. "
            "If you trust it, store it without compression."
        )


def why(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error)
