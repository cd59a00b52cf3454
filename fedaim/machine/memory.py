"""Tells running out of memory from other failures. torch reports it as a RuntimeError."""

import errno

_ON_A_GPU = ("CUDA out of memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
_ON_THE_CPU = ("DefaultCPUAllocator", "std::bad_alloc", "Cannot allocate memory")


def out_of_memory(error: BaseException) -> str | None:
    """What to tell the user, if that is what `error` means."""
    message = str(error) if isinstance(error, RuntimeError) else ""
    if any(words in message for words in _ON_A_GPU):
        return "the GPU is out of memory. Lower training.batch_size, free the GPU, or set FEDAIM_DEVICE=cpu."
    is_plain = isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
    if is_plain or any(words in message for words in _ON_THE_CPU):
        return "out of memory. Lower training.batch_size or the model's size, or use `limit` or smaller files."
    return None
