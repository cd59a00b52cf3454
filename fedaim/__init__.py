"""Federated image captioning and visual question answering.

Public: these names, `fedaim.aimnet.MambaND` with its helpers, and `fedaim.ssm_kernels.selective_scan_fn`.
Every other module is internal.
"""

from fedaim.api import compare, load_model, run
from fedaim.errors import FedaimError

__all__ = ["FedaimError", "compare", "load_model", "run"]
