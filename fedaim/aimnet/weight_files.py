"""Opens weights that came from elsewhere, without running anything in them."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from fedaim.errors import FedaimError


class _Inert:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def load_weights(path: Path) -> dict[str, Any]:
    """A safetensors file, or a PyTorch file through the loader that builds tensors and plain values only."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        # Training logs stored beside the weights name classes of their own; each becomes an inert object.
        named = get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        with safe_globals([(_Inert, name) for name in named]):
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    except OSError as error:
        raise FedaimError(f"{path}: cannot be read ({error.strerror or error}). Check the path.") from None
    except Exception:  # both loaders raise many kinds on a damaged file
        raise FedaimError(
            f"{path}: is damaged, or holds objects besides tensors, which are never loaded. "
            "Get the file again, as safetensors if you can."
        ) from None
