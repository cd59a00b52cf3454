"""Compiles Triton kernels for a real GPU, exactly as a launch would, and runs their PTX on the CPU.

Triton's interpreter never reaches the compiler, so it cannot show a fault in how a block is spread over threads.
"""

from types import SimpleNamespace

import numpy as np
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from tests.kernels.ptx import Machine


def emulate(architecture):
    target = GPUTarget("cuda", architecture, 32)
    driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    JITFunction.__getitem__ = lambda kernel, grid: lambda *given, **options: _launch(kernel, grid, given, options)


def _launch(kernel, grid, given, options):
    compiled = kernel.run(*given, grid=grid, warmup=True, **options)
    # An integer that equals 1 is compiled in, and is no parameter.
    kinds = _flat(list(compiled.src.signature.values())[: len(given)])
    arguments = [value for value, kind in zip(_flat(given), kinds, strict=True) if kind != "constexpr"]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in arguments if torch.is_tensor(t)}
    memory = {start: torch.empty(0, dtype=torch.uint8).set_(storage).numpy() for start, storage in storages.items()}
    parameters = [value.data_ptr() if torch.is_tensor(value) else value for value in arguments]
    machine = Machine(parameters, memory, grid, 32 * compiled.metadata.num_warps, compiled.metadata.shared)
    with np.errstate(all="ignore"):
        machine.run(compiled.asm["ptx"])


def _flat(values):
    return [item for value in values for item in (value if isinstance(value, tuple) else [value])]
