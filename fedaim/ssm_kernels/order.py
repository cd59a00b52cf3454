"""The order in which a scan visits the positions of a flattened grid."""

from functools import lru_cache

import torch
from torch import Tensor


def scan_order(grid: tuple[int, ...], axis: int, reverse: bool, device: torch.device) -> Tensor:
    """Positions in row-major numbering, visited with `axis` changing fastest."""
    order = torch.arange(torch.Size(grid).numel(), device=device).view(grid).movedim(axis, -1).flatten()
    return order.flip(0) if reverse else order


# For the kernels, which only read it. Tensors that autograd may save must not come from a cache.
cached_scan_order = lru_cache(maxsize=64)(scan_order)
