"""Where fedaim and its libraries keep what can be made or fetched again."""

import os
from pathlib import Path

from platformdirs import user_cache_path

from fedaim.errors import FedaimError

# Each library's variable, and its folder in the home folder.
_LIBRARIES = {
    "HF_HOME": ".cache/huggingface",
    "TORCH_HOME": ".cache/torch",
    "NUMBA_CACHE_DIR": ".cache/numba",
    "TRITON_HOME": ".triton",
}


def cache_folder() -> Path:
    return Path(os.environ.get("FEDAIM_CACHE") or user_cache_path("fedaim"))


def can_write(folder: Path) -> bool:
    """Whether it is, or could be made, a folder that takes files."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


def check_writable(folder: Path, variables: str = "FEDAIM_CACHE") -> None:
    """Call it just before writing: a cache that is full and read-only is fine."""
    if not can_write(folder):
        raise FedaimError(f"{folder}: cannot be written. Set {variables} to a folder that can.")


def house_libraries() -> None:
    """Where the home folder cannot be written, the libraries' caches move into fedaim's. Call it before they load."""
    for variable, usual in _LIBRARIES.items():
        folder = Path(os.path.expanduser("~"), usual)  # noqa: PTH111  Path.home() raises for a user without one
        if usual.startswith(".cache/") and os.environ.get("XDG_CACHE_HOME"):
            folder = Path(os.environ["XDG_CACHE_HOME"], folder.name)
        # One that exists may hold models that were put there to be read.
        if not os.access(folder, os.R_OK) and not can_write(folder):
            os.environ.setdefault(variable, str(cache_folder().absolute() / folder.name.lstrip(".")))
