"""How much memory there is, and how to tell running out of it from other failures."""

import errno
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_ON_A_GPU = ("CUDA out of memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
_ON_THE_CPU = ("DefaultCPUAllocator", "std::bad_alloc", "Cannot allocate memory")


def out_of_memory(error: BaseException) -> str | None:
    """What to tell the user, if that is what `error` means. torch reports it as a RuntimeError."""
    message = str(error) if isinstance(error, RuntimeError) else ""
    if any(words in message for words in _ON_A_GPU):
        return "the GPU is out of memory. Lower training.batch_size, free the GPU, or set FEDAIM_DEVICE=cpu."
    is_plain = isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
    if is_plain or any(words in message for words in _ON_THE_CPU):
        return "out of memory. Lower training.batch_size or the model's size, or use `limit` or smaller files."
    return None


def capacity(device: "torch.device") -> int:
    """In bytes, used or not."""
    import psutil
    import torch

    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else ""
    return min([psutil.virtual_memory().total, *([int(limit)] if limit.isdecimal() else [])])
