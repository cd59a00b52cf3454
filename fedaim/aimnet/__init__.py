"""The shared image encoder. Only the names below are public."""

from fedaim.aimnet.mamba.checkpoints import load_mamba_nd
from fedaim.aimnet.mamba.encoder import MambaND
from fedaim.aimnet.mamba.image_model import MambaNDImageModel

__all__ = ["MambaND", "MambaNDImageModel", "load_mamba_nd"]
