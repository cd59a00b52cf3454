"""The worker of `against_commit`. It uses only public names, so that it runs on any release."""

import ctypes
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from fedaim.aimnet import MambaND
from fedaim.ssm_kernels import selective_scan_fn

SHAPE, STATES = (8, 768, 784), 16


def scan_case(channels_last: bool, shape: tuple[int, int, int] = SHAPE, dtype: torch.dtype = torch.float32) -> Callable:
    batch, channels, length = shape
    torch.manual_seed(0)

    def sequence(rows: int) -> Tensor:
        return torch.randn(batch, length, rows).mT if channels_last else torch.randn(batch, rows, length)

    u, delta, z, grad, B, C = map(sequence, [channels] * 4 + [STATES] * 2)
    A, D, bias = -torch.arange(1.0, STATES + 1).repeat(channels, 1), torch.ones(channels), torch.randn(channels) - 4
    leaves = [tensor.to(dtype).requires_grad_() for tensor in (u, delta, A, B, C, D, z, bias)]

    def run() -> list[Tensor]:
        y = selective_scan_fn(*leaves, True)
        return [y.detach(), *torch.autograd.grad(y, leaves, grad.to(dtype))]

    return run


def encoder_case(frames: int) -> Callable:
    torch.manual_seed(0)
    encoder, tokens = MambaND(192, 6, dimensions=3), torch.randn(8, frames, 6, 6, 192)
    return lambda: torch.autograd.grad(encoder(tokens).square().mean(), list(encoder.parameters()))


class Turns:
    def prepare(self, kind: str, argument: int) -> float:
        """Returns the peak memory above that of the inputs, in MB."""
        from benchmarks.measuring import reset_peak, resident_mb

        self.run = scan_case(bool(argument)) if kind == "scan" else encoder_case(argument)
        self.run()
        ctypes.CDLL(None).malloc_trim(0)
        reset_peak()
        before = resident_mb()
        self.run()
        return resident_mb(peak=True) - before

    def time(self) -> float:
        started = time.perf_counter()
        self.run()
        return 1000 * (time.perf_counter() - started)

    def error(self) -> float:
        """The largest, over the output and the gradients, of the relative error in the Euclidean norm."""
        got, right = (scan_case(False, (2, 64, 784), dtype)() for dtype in (torch.float32, torch.float64))
        return max(float((a - b).norm() / b.norm()) for a, b in zip(got, right, strict=True))

    def limit(self) -> float:
        from benchmarks.scan import MULTIPLIES, multiply_adds_per_second

        return 1000 * MULTIPLIES * STATES * torch.Size(SHAPE).numel() / multiply_adds_per_second()


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    turns = Turns()
    for line in sys.stdin:
        what, arguments = json.loads(line)
        print(json.dumps(getattr(turns, what)(*arguments)), flush=True)
