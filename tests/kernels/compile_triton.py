"""Compiles the Triton kernels for the architecture in argv, with no GPU, and prints the binaries' sizes."""

import sys
from itertools import product

import triton
from triton.backends.compiler import GPUTarget

from fedaim.ssm_kernels.triton_scan import convolution, kernels, launch

CHUNK, BLOCK, WARPS = launch.MANY_SEQUENCES
SIZES = {"CHUNK": CHUNK, "STATES": 16, "TILE": BLOCK // 16}
CONVOLUTION_SIZES = {"TAPS": 4, "STEPS": convolution.STEPS, "TILE": convolution.TILE}
ACTIVATIONS = ("u", "delta", "z", "B", "C", "y", "dy", "du", "ddelta", "dz", "x", "dx")


def kind_of(name, precision):
    if name.isupper() and len(name) > 1:
        return "constexpr"
    if name.endswith("_strides"):
        return ("i32",) * (4 if name[:-8] in ("B", "C", "dB", "dC") else 3)
    if name in ("channels", "groups", "states", "length"):
        return "i32"
    return "*i64" if name == "order" else f"*{precision}" if name in ACTIVATIONS else "*fp32"


if __name__ == "__main__":
    architecture, precision, in_order = int(sys.argv[1]), sys.argv[2], sys.argv[3] == "in-order"
    modules = (kernels, {**SIZES, "IN_ORDER": in_order}, WARPS), (convolution, CONVOLUTION_SIZES, 4)
    for (module, sizes, warps), way in product(modules, ("forward", "backward")):
        kernel = getattr(module, f"{way}_kernel")
        signature = {name: kind_of(name, precision) for name in kernel.arg_names}
        constants = {name: sizes.get(name, True) for name, kind in signature.items() if kind == "constexpr"}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        binary = triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": warps})
        assert f".target sm_{architecture}" in binary.asm["ptx"]
        assert "atom." not in binary.asm["ptx"]
        print(len(binary.asm["cubin"]))
