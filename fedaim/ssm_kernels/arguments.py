"""What the operators hand to a back end. All outputs are allocated for it."""

from typing import NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    u: Tensor  # (batch, channels, length), as are delta and z; any strides, any of the three types
    delta: Tensor
    z: Tensor | None
    B: Tensor  # (batch, groups, state, length), as is C
    C: Tensor
    A: Tensor  # (channels, state); this, D and the bias are contiguous float32
    D: Tensor
    delta_bias: Tensor
    softplus: bool
    order: Tensor  # (length,) int64: the position of each step
    in_order: bool  # whether that is simply 0, 1, 2...


class Gradients(NamedTuple):
    """Float32 sums that several workers contribute to are kept apart, then added in a fixed order."""

    u: Tensor
    delta: Tensor
    z: Tensor | None
    B: Tensor  # (batch, groups x tiles of channels, state, length), as is C
    C: Tensor
    A: Tensor  # (batch, channels, state)
    D: Tensor  # (batch, channels), as is the bias
    delta_bias: Tensor
