"""Spares the kernels page faults, which would take a third as long as the scan itself."""

import ctypes
import mmap
import os
import platform
import sys
from functools import cache

from torch import Tensor

_HUGE_PAGE = 2**21
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def ask_for_huge_pages(*outputs: Tensor | None) -> None:
    for output in outputs if sys.platform == "linux" else ():
        if output is not None and output.nbytes > 2 * _HUGE_PAGE:
            start = -(-output.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
            size = (output.data_ptr() + output.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


@cache
def keep_freed_memory() -> None:
    """glibc would give a step's memory back, and the next step would fault it in again. The user's own choice wins."""
    is_chosen = "MALLOC_TRIM_THRESHOLD_" in os.environ or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and not is_chosen:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that glibc allows. It no longer adjusts this itself
