"""The public function: it checks its arguments and picks a back end."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from fedaim.ssm_kernels import operators
from fedaim.ssm_kernels.order import scan_order
from fedaim.ssm_kernels.reference import reference_scan
from fedaim.ssm_kernels.triton_scan.requirements import what_triton_lacks

_TRITON_LACKS = what_triton_lacks()
_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    reverse: bool = False,
    grid: Sequence[int] | None = None,
    axis: int = -1,
) -> Tensor | tuple[Tensor, Tensor]:
    """h[t] = exp(dt[t] A) h[t-1] + dt[t] B[t] u[t];  y[t] = (C[t] . h[t] + D u[t]) silu(z[t]).

    u, delta, z: (batch, channels, length), with any strides. dt is delta plus delta_bias, then softplus.
    A: (channels, state), real. D, delta_bias: (channels,).
    B, C: (batch, state, length), (batch, groups, state, length), or (channels, state) if constant.

    With `grid`, the length is that grid flattened row by row, and the scan runs along its `axis`, line after
    line. `reverse` runs it backwards. Either way, inputs and output keep their own order.

    Returns y, like u; with `return_last_state`, also the float32 state (batch, channels, state).
    """
    _check(u, delta, A, B, C, D, z, delta_bias)
    sizes = [u.shape[2]] if grid is None else list(grid)
    if math.prod(sizes) != u.shape[2] or min(sizes, default=0) < 1 or not -len(sizes) <= axis < len(sizes):
        raise ValueError(f"grid {tuple(sizes)} with axis {axis} does not fit the length {u.shape[2]}.")
    B, C = (_grouped(matrix, u) for matrix in (B, C))
    if B.shape[1] != C.shape[1]:
        groups = math.lcm(B.shape[1], C.shape[1])
        B, C = (matrix.repeat_interleave(groups // matrix.shape[1], dim=1) for matrix in (B, C))
    given = [tensor for tensor in (u, delta, A, B, C, D, z, delta_bias) if tensor is not None]
    if has_kernel(u.device) and all(tensor.dtype != torch.float64 for tensor in given):
        needs_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)
        y, state, _ = operators.scan(
            u, delta, A, B, C, D, z, delta_bias, delta_softplus, sizes, axis, reverse, needs_backward
        )
    else:
        order = scan_order(tuple(sizes), axis, reverse, torch.device("cpu"))
        y, state = reference_scan(u, delta, A, B, C, D, z, delta_bias, delta_softplus, order)
    return (y, state) if return_last_state else y


def has_kernel(device: torch.device) -> bool:
    if device.type == "cuda" and _TRITON_LACKS and not torch.compiler.is_compiling():
        warnings.warn(f"The scan runs as a plain loop, many times slower. Install {_TRITON_LACKS}.", stacklevel=1)
    return device.type == "cpu" or (device.type == "cuda" and not _TRITON_LACKS)


def _grouped(matrix: Tensor, u: Tensor) -> Tensor:
    """A view of shape (batch, groups, state, length)."""
    if matrix.ndim == 2:
        return matrix[None, :, :, None].expand(len(u), -1, -1, u.shape[2])
    return matrix[:, None] if matrix.ndim == 3 else matrix


def _check(*tensors: Tensor | None) -> None:
    named = dict(zip(("u", "delta", "A", "B", "C", "D", "z", "delta_bias"), tensors, strict=True))
    given = {}
    for name, tensor in named.items():
        if tensor is None and name in ("D", "z", "delta_bias"):
            continue
        if not isinstance(tensor, Tensor) or tensor.dtype not in _TYPES:
            kind = getattr(tensor, "dtype", type(tensor).__name__)
            raise TypeError(f"{name} must be a real floating-point tensor, not {kind}.")
        given[name] = tensor
        if tensor.device != given["u"].device:
            raise ValueError(f"{name} is on {tensor.device} and u on {given['u'].device}. Move them together.")
    u, A = given["u"], given["A"]
    if u.ndim != 3 or 0 in u.shape[1:]:
        raise ValueError(f"u must be (batch, channels >= 1, length >= 1), not {tuple(u.shape)}.")
    batch, channels, length = u.shape
    if A.ndim != 2 or A.shape[0] != channels or A.shape[1] == 0:
        raise ValueError(f"A must be (channels = {channels}, state >= 1), not {tuple(A.shape)}.")
    for name, shape in {"delta": u.shape, "z": u.shape, "D": (channels,), "delta_bias": (channels,)}.items():
        if name in given and given[name].shape != shape:
            raise ValueError(f"{name} must have the shape {tuple(shape)}, not {tuple(given[name].shape)}.")
    state = A.shape[1]
    for name in ("B", "C"):
        shape = tuple(given[name].shape)
        groups = shape[1] if len(shape) == 4 and shape[1] else 1
        layouts = (batch, state, length), (batch, groups, state, length), (channels, state)
        if shape not in layouts or channels % groups:
            raise ValueError(
                f"{name} must be (batch, state, length) = {layouts[0]}, the same with groups that divide "
                f"{channels} after the batch, or (channels, state) = {layouts[2]}; not {shape}."
            )
