"""The causal convolution and its SiLU. A program takes STEPS steps of TILE channels of one sample."""

# Triton reads annotations as kernel types, so only compile-time constants carry one.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

STEPS, TILE = 16, 128  # a tile has a channel for each thread, so no two threads write one sum


@triton.jit
def _locate(length, STEPS: tl.constexpr, TILE: tl.constexpr):
    spans = tl.cdiv(length, STEPS)
    t = tl.program_id(0) % spans * STEPS + tl.arange(0, STEPS)
    return (tl.program_id(0) // spans).to(tl.int64), t, tl.program_id(1) * TILE + tl.arange(0, TILE)


@triton.jit
def _rows(tensor, strides, order, sample, t, channel, length, channels):
    """Addresses (STEPS, TILE) at the steps t, and which of them exist."""
    exists = (t >= 0) & (t < length)
    position = tl.load(order + t, mask=exists, other=0)
    start = tensor + sample * strides[0]
    addresses = start + position[:, None] * strides[1] + channel[None, :] * strides[2]
    return addresses, exists[:, None] & (channel < channels)[None, :]


@triton.jit
def _read(tensor, strides, order, sample, t, channel, length, channels):
    addresses, exists = _rows(tensor, strides, order, sample, t, channel, length, channels)
    return tl.load(addresses, mask=exists, other=0).to(tl.float32)


@triton.jit
def _weight(weights, row, channel, channels):
    return tl.load(weights + row * channels + channel, mask=channel < channels, other=0)[None, :]


@triton.jit
def _convolved(x, strides, weights, order, sample, t, channel, length, channels, TAPS: tl.constexpr):
    total = _weight(weights, TAPS, channel, channels)
    for tap in tl.static_range(TAPS):
        earlier = _read(x, strides, order, sample, t - TAPS + 1 + tap, channel, length, channels)
        total = total + earlier * _weight(weights, tap, channel, channels)
    return total


@triton.jit
def forward_kernel(
    x, x_strides, y, y_strides, weights, order, length, channels,
    TAPS: tl.constexpr, STEPS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    sample, t, channel = _locate(length, STEPS, TILE)
    total = _convolved(x, x_strides, weights, order, sample, t, channel, length, channels, TAPS)
    addresses, exists = _rows(y, y_strides, order, sample, t, channel, length, channels)
    tl.store(addresses, total * tl.sigmoid(total), mask=exists)


@triton.jit
def backward_kernel(
    x, x_strides, dy, dy_strides, dx, dx_strides, weights, d_weights, order, length, channels,
    TAPS: tl.constexpr, STEPS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Each program writes its own sums for the weights, so there are no atomics."""
    sample, t, channel = _locate(length, STEPS, TILE)
    sums = d_weights + tl.program_id(0).to(tl.int64) * (TAPS + 1) * channels + channel
    total = tl.zeros((STEPS, TILE), tl.float32)
    for back in tl.static_range(TAPS):
        before = _convolved(x, x_strides, weights, order, sample, t + back, channel, length, channels, TAPS)
        opened = tl.sigmoid(before)
        gradient = _read(dy, dy_strides, order, sample, t + back, channel, length, channels) * opened
        gradient = gradient * (1 + before * (1 - opened))
        total += gradient * _weight(weights, TAPS - 1 - back, channel, channels)
        if back == 0:
            tl.store(sums + TAPS * channels, tl.sum(gradient, 0), mask=channel < channels)
            for tap in tl.static_range(TAPS):
                earlier = _read(x, x_strides, order, sample, t - TAPS + 1 + tap, channel, length, channels)
                tl.store(sums + tap * channels, tl.sum(gradient * earlier, 0), mask=channel < channels)
    addresses, exists = _rows(dx, dx_strides, order, sample, t, channel, length, channels)
    tl.store(addresses, total, mask=exists)
