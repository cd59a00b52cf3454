"""Exponentials and their kin on vectors, to about 2e-7."""

from typing import Any

from numba import njit

from fedaim.ssm_kernels.cpu.simd import ROUNDER, absolute, fma, if_negative, power_of_two, times_power_of_two

LOG2_E = 1.4426950408889634
SAFE_EXPONENT = 125.0
C1, C2, C3, C4, C5 = 0.693146978, 0.24022242, 0.0555073377, 0.00967151753, 0.00132647352
Vector = Any
inlined = njit(forceinline=True, error_model="numpy")


@inlined
def _exp2_near_zero(f: Vector) -> Vector:
    """A minimax fit on [-0.5, 0.5] that is exactly 1 at 0, so that tiny steps do not drift over a long sequence."""
    return fma(fma(fma(fma(fma(f, C5, C4), f, C3), f, C2), f, C1), f, 1.0)


@inlined
def exp2(x: Vector) -> Vector:
    rounded = x + ROUNDER
    return _exp2_near_zero(x - (rounded - ROUNDER)) * power_of_two(rounded)


@inlined
def exp2_of_product(a: Vector, b: Vector) -> Vector:
    """Fewer operations than `exp2`, for |a b| < SAFE_EXPONENT only."""
    rounded = fma(a, b, 1.5 * 2**23)
    return times_power_of_two(_exp2_near_zero(fma(a, b, 1.5 * 2**23 - rounded)), rounded)


@inlined
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp2(x * -LOG2_E))


@inlined
def softplus(x: Vector) -> tuple[Vector, Vector]:
    """Its value, and its slope.

    The value is max(x, 0) + log(1 + e), with e = exp(-|x|), as 2 atanh(e / (2 + e)): accurate for the smallest e too.
    """
    e = exp2(absolute(x) * -LOG2_E)
    s = e / (2.0 + e)
    q = s * s
    series = fma(fma(fma(fma(fma(fma(q, 2 / 13, 2 / 11), q, 2 / 9), q, 2 / 7), q, 2 / 5), q, 2 / 3), q, 2.0)
    return fma(s, series, if_negative(x, 0.0, x)), if_negative(x, e, 1.0) / (1.0 + e)
