"""Faster float32 matrix products on AMD's processors with AVX-512.

torch gives these products to MKL, which leaves AVX-512 unused there. Allowing torch bf16 products is its one public way
to choose oneDNN instead. oneDNN takes up that allowance only where there is AMX, and elsewhere stays in float32.
A call costs more in oneDNN, so this is for training and extraction, not for the tiny products of decoding.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

_MATMUL = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]  # torch adds it at run time


class _Users:
    """The setting is the whole process's, and threads come and go in any order."""

    lock = threading.Lock()
    count = 0


@contextmanager
def fast_products() -> Iterator[None]:
    """A precision that the calling program has chosen stays. Otherwise torch is left as it was found."""
    with _Users.lock:
        applies = _Users.count > 0 or (_MATMUL.fp32_precision == "none" and _loses_nothing())
        if applies:
            _Users.count += 1
            _MATMUL.fp32_precision = "bf16"
    try:
        yield
    finally:
        if applies:
            with _Users.lock:
                _Users.count -= 1
                if not _Users.count:
                    _MATMUL.fp32_precision = "none"


@cache
def _loses_nothing() -> bool:
    """Tried as well as asked, since a later oneDNN may take up the allowance on more processors."""
    if not torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        return False
    exact = torch.full((256, 256), 1 + 2**-23, dtype=torch.float32, device="cpu")  # bf16 would round it to 1
    _MATMUL.fp32_precision = "bf16"
    try:
        with torch.autocast("cpu", enabled=False):
            return torch.equal(exact @ torch.eye(256, out=torch.empty_like(exact)), exact)
    finally:
        _MATMUL.fp32_precision = "none"
