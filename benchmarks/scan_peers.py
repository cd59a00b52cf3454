"""Other selective scans, each as a function of (u, delta, A, B, C, D, z, delta_bias) with softplus on."""

import inspect
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional as F

from fedaim.ssm_kernels import selective_scan_fn

Scan = Callable[..., Tensor]


def _step(state: Tensor, u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    state = torch.exp(dt[..., None] * A) * state + (dt * u)[..., None] * B[:, None]
    return state, (state * C[:, None]).sum(-1)


def _loop(step: Callable[..., tuple[Tensor, Tensor]], *tensors: Tensor) -> Tensor:
    u, delta, A, B, C, D, z, bias = tensors
    dt = F.softplus(delta + bias[:, None])
    state, outputs = u.new_zeros(len(u), *A.shape).requires_grad_(), []
    # Time first and unbound once: indexing inside the loop would make the backward pass quadratic.
    for u_t, dt_t, B_t, C_t in zip(*(x.permute(2, 0, 1).contiguous().unbind() for x in (u, dt, B, C)), strict=True):
        state, y = step(state, u_t, dt_t, A, B_t, C_t)
        outputs.append(y)
    return (torch.stack(outputs).permute(1, 2, 0) + D[:, None] * u) * F.silu(z)


def _mambapy(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, bias: Tensor) -> Tensor:
    from mambapy.mamba import MambaBlock

    dt = F.softplus(delta + bias[:, None])
    return MambaBlock.selective_scan(None, u.mT, dt.mT, A, B.mT, C.mT, D).mT * F.silu(z)


def _transformers() -> Scan:
    from transformers.models.mamba.modeling_mamba import mamba_selective_scan

    return partial(inspect.unwrap(mamba_selective_scan), delta_softplus=True)  # its own PyTorch path


def _mamba_ssm() -> Scan:
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn as cuda_scan

    return partial(cuda_scan, delta_softplus=True)


SCANS: dict[str, Callable[[], Scan]] = {
    "fedaim": lambda: partial(selective_scan_fn, delta_softplus=True),
    "plain loop": lambda: partial(_loop, _step),
    "compiled step": lambda: partial(_loop, torch.compile(_step, dynamic=False)),
    "mambapy": lambda: _mambapy,
    "transformers": _transformers,
}
if torch.cuda.is_available() and find_spec("mamba_ssm"):
    SCANS["mamba-ssm"] = _mamba_ssm
