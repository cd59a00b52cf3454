"""Converts the authors' checkpoints."""

import re
from os import PathLike
from pathlib import Path

from fedaim.aimnet.mamba.image_model import WIDTHS, MambaNDImageModel
from fedaim.aimnet.weight_files import load_weights
from fedaim.errors import FedaimError

_RENAMES = {
    r"patch_embed\.projection\.": "patches.",
    r"pos_embed$": "positions",
    r"layers\.(\d+)\.down_sample_layer\.": r"encoder.merges.\1.",
    r"layers\.": "encoder.layers.",
    r"ln1\.": "norm.",
    r"ln2\.": "pooled_norm.",
}


def load_mamba_nd(path: str | PathLike[str]) -> MambaNDImageModel:
    """The backbone in a Mamba-ND ImageNet checkpoint, such as in1k/mamba2d_s.pth. No code in it is run."""
    stored = load_weights(Path(path))
    stored = stored.get("state_dict", stored)
    try:
        weights = {_rename(key): value for key, value in stored.items() if key.startswith("backbone.")}
        presets = {width: preset for preset, width in WIDTHS.items()}
        model = MambaNDImageModel(presets[weights["positions"].shape[-1]])
        model.load_state_dict(weights)
    except (KeyError, AttributeError, RuntimeError):
        raise FedaimError(f"{path}: is not a Mamba-ND 2D-S/8 or 2D-B/8 checkpoint. Check the file.") from None
    return model.eval()


def _rename(key: str) -> str:
    key = key.removeprefix("backbone.")
    return next((re.sub(f"^{old}", new, key) for old, new in _RENAMES.items() if re.match(old, key)), key)
