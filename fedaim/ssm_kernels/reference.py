"""The scan in plain PyTorch: the definition that the kernels are tested against."""

import torch
from torch import Tensor
from torch.nn import functional as F


def reference_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    order: Tensor,
) -> tuple[Tensor, Tensor]:
    """B and C are (batch, groups, state, length). Returns the output and the last state."""
    dtype = torch.promote_types(u.dtype, torch.float32)
    x, step = u.to(dtype), delta.to(dtype)
    if delta_bias is not None:
        step = step + delta_bias[:, None]
    if delta_softplus:
        step = F.softplus(step, threshold=40)
    group = torch.arange(u.shape[1], device=u.device) // (u.shape[1] // B.shape[1])
    state, outputs = x.new_zeros(len(u), *A.shape), {}
    xs, steps, Bs, Cs = (tensor.unbind(-1) for tensor in (x, step, B, C))
    for t in order.tolist():
        dt = steps[t][..., None]  # (batch, channels, 1)
        state = torch.exp(dt * A) * state + dt * Bs[t][:, group] * xs[t][..., None]
        outputs[t] = (state * Cs[t][:, group]).sum(-1)
    y = torch.stack([outputs[t] for t in range(len(order))], dim=-1)
    if D is not None:
        y = y + D[:, None] * x
    if z is not None:
        y = y * F.silu(z.to(dtype))
    return y.to(u.dtype), state
