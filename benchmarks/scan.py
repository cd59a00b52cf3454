"""Forward plus backward of the selective scan beside its peers, on the GPU if there is one."""

import argparse
import ctypes
import statistics
import subprocess
import time
from collections.abc import Callable

import numpy as np
import torch
from numba import njit
from torch import Tensor

from benchmarks.measuring import in_fresh_process, reset_peak, resident_mb
from benchmarks.scan_peers import SCANS
from fedaim.machine.devices import pick_device
from fedaim.ssm_kernels.cpu.simd import LANES, WIDE, fma
from fedaim.ssm_kernels.cpu.tiles import get_wide, put

SHAPES = [(8, 384, 196), (8, 768, 784), (1, 768, 4096)]
STATES, PEER_SECONDS = 16, 45
# Multiplications and fused multiply-adds for each channel, state and step in `cpu.recurrence`: 10 forward, 18 back.
MULTIPLIES = 28
DEVICE = pick_device()
ON_GPU = DEVICE.type == "cuda"
SHAPES += [(64, 768, 784)] * ON_GPU


def passes(name: str, batch: int, channels: int, length: int) -> Callable[[], list[Tensor]]:
    torch.manual_seed(0)
    u, delta, z, grad = (torch.randn(batch, channels, length) for _ in range(4))
    B, C = (torch.randn(batch, STATES, length) for _ in range(2))
    A, D, bias = -torch.arange(1.0, STATES + 1).repeat(channels, 1), torch.ones(channels), torch.randn(channels) - 4
    leaves = [tensor.to(DEVICE).requires_grad_() for tensor in (u, delta, A, B, C, D, z, bias)]
    scan, grad = SCANS[name](), grad.to(DEVICE)

    def run() -> list[Tensor]:
        y = scan(*leaves)
        results = [y.detach(), *torch.autograd.grad(y, leaves, grad)]
        if ON_GPU:
            torch.cuda.synchronize()
        return results

    return run


def seconds(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def measure(name: str, shape: list[int]) -> dict[str, float]:
    """The median time after a warm-up, and the peak memory above that of the inputs."""
    run = passes(name, *shape)
    norms = [float(tensor.double().norm()) for tensor in run()]
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        times = [seconds(run)]
        memory = (torch.cuda.max_memory_allocated() - before) / 1e6
    else:
        ctypes.CDLL(None).malloc_trim(0)
        reset_peak()
        before = resident_mb()
        times = [seconds(run)]
        memory = resident_mb(peak=True) - before
    while sum(times) < (0.5 if ON_GPU else 2):
        times.append(seconds(run))
    return {"ms": 1000 * statistics.median(times), "mb": memory, "norms": norms}


def measure_apart(name: str, shape: list[int], limit: float | None = None) -> dict[str, float]:
    """A CPU's peak memory needs a fresh process; a GPU's allocator keeps its own count."""
    return (
        measure(name, shape) if ON_GPU else in_fresh_process("benchmarks.scan", "measure", name, shape, timeout=limit)
    )


@njit
def _multiply_adds(count: int, x: float) -> object:
    out = np.arange(3 * WIDE * LANES, dtype=np.float32)
    at = np.int64(out.ctypes.data)
    a, b, c = get_wide(at, 0), get_wide(at, WIDE), get_wide(at, 2 * WIDE)
    for _ in range(count):  # twelve registers of independent chains keep every unit busy
        a, b, c = fma(a, x, x), fma(b, x, x), fma(c, x, x)
    put(at, 0, a + b + c)
    return out


def multiply_adds_per_second() -> float:
    """On the processor's widest vectors; one core's rate times the number of threads."""
    count = 20_000_000
    best = min(seconds(lambda: _multiply_adds(count, 0.5)) for _ in range(5))
    return 3 * WIDE * LANES * count / best * torch.get_num_threads()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", default=list(SCANS), help="those of these that are installed")
    parser.add_argument("--shape", nargs=3, type=int, metavar=("BATCH", "CHANNELS", "LENGTH"))
    options = parser.parse_args()
    device = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
    print(f"{device}, float32, state {STATES}, torch {torch.__version__}")
    for shape in [options.shape] if options.shape else SHAPES:
        print(f"\n(batch, channels, length) = {shape}")
        for name in (name for name in SCANS if name in ("fedaim", *options.peers)):
            try:
                limit = None if name in ("fedaim", "compiled step") else PEER_SECONDS
                found = measure_apart(name, shape, limit)
            except subprocess.TimeoutExpired:
                print(f"  {name:14} did not finish two passes in {PEER_SECONDS} s", flush=True)
                continue
            except (ImportError, torch.OutOfMemoryError) as error:
                if name == "fedaim":
                    raise
                print(f"  {name:14} is not available ({error})", flush=True)
                continue
            if name == "fedaim":
                ours = found
            torch.testing.assert_close(found["norms"], ours["norms"], rtol=1e-3, atol=0)
            ratios = f"{found['ms'] / ours['ms']:7.1f} x time {found['mb'] / max(ours['mb'], 0.1):6.1f} x memory"
            print(f"  {name:14} {found['ms']:9.2f} ms {found['mb']:7.0f} MB {ratios}", flush=True)
        if not ON_GPU:
            floor = 1000 * MULTIPLIES * STATES * torch.Size(shape).numel() / multiply_adds_per_second()
            print(f"  arithmetic limit: {floor:.1f} ms, {floor / ours['ms']:.0%} of fedaim's time")
    print("\nTen times the length")
    for batch, channels, length in [options.shape] if options.shape else [(8, 384, 196), (1, 768, 410)]:
        short, long = (measure_apart("fedaim", [batch, channels, n]) for n in (length, 10 * length))
        before, after = short["ms"], long["ms"]
        print(f"  ({batch}, {channels}, {length}): {before:.1f} > {after:.1f} ms, {after / before:.1f} x")


if __name__ == "__main__":
    main()
