"""Folders of pretrained models that are carried to a machine with no internet, or inside an exported model.

A model lies in NAME/REVISION, beside a SHA256SUMS file that `sha256sum --check` reads too. A file NAME/.TAG
holds the commit that a tag or branch stood for when it was fetched.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryDirectory

from fedaim.errors import FedaimError
from fedaim.storage.files import write_atomically

SUMS = "SHA256SUMS"
FROZEN = "frozen"  # such a folder, inside an exported model
_named: ContextVar[tuple[Path, ...]] = ContextVar("model_folders", default=())


@contextmanager
def models_from(folder: Path) -> Iterator[None]:
    """Models that are opened inside this block are looked for in `folder` first, and keep loading from there."""
    token = _named.set((folder.absolute(), *_named.get()))
    try:
        yield
    finally:
        _named.reset(token)


def find_carried(name: str, revision: str = "*") -> list[Path]:
    """The model's folders in the first place that has any."""
    places = list(_named.get())
    if named := os.environ.get("FEDAIM_MODELS"):
        places.append(Path(named).expanduser().absolute())
        if not places[-1].is_dir():
            raise FedaimError(f"FEDAIM_MODELS: {named} is not a folder. Name one from `fedaim fetch-models`.")
    found = ([path for path in (place / name).glob(revision) if path.name[0] != "."] for place in places)
    return sorted(next(filter(None, found), []))


def note_tag(folder: Path, tag: str) -> None:
    write_atomically(folder.with_name(f".{tag}"), folder.name)


def has_tag(folder: Path, tag: str) -> bool:
    note = folder.with_name(f".{tag}")
    return note.is_file() and note.read_bytes().strip() == folder.name.encode()


def carry(files: Mapping[str, Path], target: Path) -> Path:
    """Copy the files under their names. The folder appears whole or not at all, and replaces a damaged one."""
    sums = "".join(f"{_digest(path)}  {name}\n" for name, path in sorted(files.items()))
    if not _first_damaged(target) and (target / SUMS).read_bytes() == sums.encode():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
        draft = Path(scratch, "draft")
        for name, path in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, draft / name)
        (draft / SUMS).write_bytes(sums.encode())
        if target.exists():
            target.rename(Path(scratch, "old"))
        draft.rename(target)
    return target


def check_carried(folder: Path) -> None:
    if damaged := _first_damaged(folder):
        raise FedaimError(f"{damaged}: is missing or damaged. Copy the folder of models again.")


def _first_damaged(folder: Path) -> Path | None:
    lines = (folder / SUMS).read_text("utf-8", "replace").splitlines() if (folder / SUMS).is_file() else []
    if not lines or not all(line[64:66] == "  " for line in lines):
        return folder / SUMS
    listed = ((folder / line[66:], line[:64]) for line in lines)
    return next((path for path, digest in listed if not path.is_file() or _digest(path) != digest), None)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
