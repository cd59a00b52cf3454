"""Picks the device and its arithmetic."""

import os
import re
from functools import cache

import torch

from fedaim.errors import FedaimError
from fedaim.machine.terminal import log


def pick_device() -> torch.device:
    """FEDAIM_DEVICE is auto, cpu, cuda or cuda:N. It is no part of the settings: each machine has its own."""
    return _device_named(os.environ.get("FEDAIM_DEVICE", "").strip().lower() or "auto")


@cache
def _device_named(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise FedaimError(f"FEDAIM_DEVICE: '{name}' is not a device. Choose from: auto, cpu, cuda, cuda:N.")
    if name == "cpu" or (name == "auto" and not torch.cuda.device_count()):
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    if (fault := _fault_of(device)) is None:
        return device
    fix = "Install a build of torch that suits the GPU and its driver, or set FEDAIM_DEVICE=cpu."
    if name != "auto":
        raise FedaimError(f"FEDAIM_DEVICE: {name} cannot be used ({fault}). {fix}")
    log.warning("The GPU cannot be used (%s), so this runs on the CPU. %s", fault, fix)
    return torch.device("cpu")


def _fault_of(device: torch.device) -> str | None:
    """torch calls a GPU available even if it holds no code for it. Only running something tells."""
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        return f"torch {torch.__version__} finds {count} GPU{'' if count == 1 else 's'}"
    try:
        _compute_on(device)
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return None


def _compute_on(device: torch.device) -> None:
    if device.index is not None:
        torch.cuda.set_device(device)
    torch.ones(2, device=device).sum().item()


def autocast(device: torch.device) -> torch.autocast:
    """bf16 on a CUDA device that has it, float32 elsewhere."""
    return torch.autocast(device.type, torch.bfloat16, enabled=_has_bf16(device))


def _has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def _precision() -> str:
    name = os.environ.get("FEDAIM_PRECISION", "").strip().lower() or "auto"
    if name not in ("auto", "float32", "bfloat16"):
        raise FedaimError(f"FEDAIM_PRECISION: '{name}' is not a precision. Choose from: auto, float32, bfloat16.")
    return name


def frozen_dtype(device: torch.device) -> torch.dtype:
    """For large pretrained weights: bf16 where the hardware multiplies it, unless FEDAIM_PRECISION says otherwise."""
    is_native = _has_bf16(device) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if _precision() == "bfloat16" or (_precision() == "auto" and is_native) else torch.float32


def has_int8(device: torch.device) -> bool:
    """Whether a backbone may multiply in integers there. Only x86 processors have been measured."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return _precision() == "auto" and device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()
