"""The fused forward and backward kernels.

A program takes one sample and one tile of channels through the sequence, a chunk at a time, with a parallel
scan inside each chunk. Blocks are (steps, states, channels). No atomics are used, so runs repeat exactly.
"""

# Triton reads annotations as kernel types, so only compile-time constants carry one.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _chain(decay_1, value_1, decay_2, value_2):
    return decay_1 * decay_2, value_1 * decay_2 + value_2


@triton.jit
def _chain_apart(decay_1, kept_1, new_1, decay_2, kept_2, new_2):
    """As `_chain`, with the newest input held apart: subtracting it afterwards would lose a small rest."""
    return decay_1 * decay_2, (kept_1 + new_1) * decay_2 + kept_2, new_2


@triton.jit
def _softplus(x):
    e = tl.exp(-tl.abs(x))
    # 1 + e would round away most of a small e.
    series = e * (1 + e * (-1 / 2 + e * (1 / 3 + e * (-1 / 4 + e * (1 / 5)))))
    return tl.where(x < 0, 0.0, x) + tl.where(e < 0.0625, series, tl.log(1 + e))


@triton.jit
def _locate(channels, groups, TILE: tl.constexpr):
    """This program's sample, group, tile among all groups, channels, and which of those exist."""
    per_group = channels // groups
    tiles = tl.cdiv(per_group, TILE)
    program = tl.program_id(0).to(tl.int64)
    sample, tile = program // (groups * tiles), program % (groups * tiles)
    inside = tile % tiles * TILE + tl.arange(0, TILE)
    return sample, tile // tiles, tile, tile // tiles * per_group + inside, inside < per_group


@triton.jit
def _positions(order, steps, length, IN_ORDER: tl.constexpr):
    return steps.to(tl.int64) if IN_ORDER else tl.load(order + steps, steps < length, other=0)


@triton.jit
def _offsets(strides, sample, rows, positions):
    return sample * strides[0] + rows[None, :] * strides[-2] + positions[:, None] * strides[-1]


@triton.jit
def _load(pointer, strides, sample, rows, positions, mask):
    """(steps, rows) in float32."""
    return tl.load(pointer + _offsets(strides, sample, rows, positions), mask, other=0).to(tl.float32)


@triton.jit
def _store(pointer, strides, sample, rows, positions, mask, value):
    tl.store(pointer + _offsets(strides, sample, rows, positions), value.to(pointer.dtype.element_ty), mask)


@triton.jit
def _step_size(raw, mask, SOFTPLUS: tl.constexpr):
    """Past the end it is 0, which leaves the state as it is."""
    return tl.where(mask, _softplus(raw) if SOFTPLUS else raw, 0.0)


@triton.jit
def _row(block, index, CHUNK: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, CHUNK)[:, None, None] == index, block, 0.0), 0)


# fmt: off
@triton.jit
def forward_kernel(
    u, u_strides, delta, delta_strides, z, z_strides, B, B_strides, C, C_strides, y, y_strides,
    A, D, delta_bias, order, starts, last, channels, groups, states, length,
    SOFTPLUS: tl.constexpr, GATED: tl.constexpr, IN_ORDER: tl.constexpr,
    CHUNK: tl.constexpr, STATES: tl.constexpr, TILE: tl.constexpr, KEEP_STARTS: tl.constexpr,
):
    # fmt: on
    sample, group, _, channel, has_channel = _locate(channels, groups, TILE)
    n = tl.arange(0, STATES).to(tl.int64)
    has_state = (n < states)[:, None] & has_channel[None, :]
    rates = tl.load(A + channel[None, :] * states + n[:, None], has_state, other=0)
    skip = tl.load(D + channel, has_channel, other=0)[None, :]
    bias = tl.load(delta_bias + channel, has_channel, other=0)[None, :]
    state = tl.zeros((STATES, TILE), tl.float32)
    chunks = tl.cdiv(length, CHUNK)
    for chunk in range(chunks):
        if KEEP_STARTS:
            start = ((sample * chunks + chunk) * states + n[:, None]) * channels + channel[None, :]
            tl.store(starts + start, state, has_state)
        steps = chunk * CHUNK + tl.arange(0, CHUNK)
        at = _positions(order, steps, length, IN_ORDER)
        mask = (steps < length)[:, None] & has_channel[None, :]
        state_mask = (steps < length)[:, None] & (n < states)[None, :]
        x = _load(u, u_strides, sample, channel, at, mask)
        dt = _step_size(_load(delta, delta_strides, sample, channel, at, mask) + bias, mask, SOFTPLUS)
        b = _load(B + group * B_strides[1], B_strides, sample, n, at, state_mask)[:, :, None]
        c = _load(C + group * C_strides[1], C_strides, sample, n, at, state_mask)[:, :, None]
        decay = tl.exp(dt[:, None, :] * rates[None, :, :])
        decays, h = tl.associative_scan((decay, (dt * x)[:, None, :] * b), 0, _chain)
        h += decays * state[None, :, :]
        state = _row(h, CHUNK - 1, CHUNK)
        out = tl.sum(h * c, 1) + skip * x
        if GATED:
            gate = _load(z, z_strides, sample, channel, at, mask)
            out *= gate * tl.sigmoid(gate)
        _store(y, y_strides, sample, channel, at, mask, out)
    tl.store(last + (sample * channels + channel[None, :]) * states + n[:, None], state, has_state)


# fmt: off
@triton.jit
def backward_kernel(
    u, u_strides, delta, delta_strides, z, z_strides, B, B_strides, C, C_strides, dy, dy_strides,
    du, du_strides, ddelta, ddelta_strides, dz, dz_strides, dB, dB_strides, dC, dC_strides,
    A, D, delta_bias, order, starts, d_last, dA, dD, dbias, channels, groups, states, length,
    SOFTPLUS: tl.constexpr, GATED: tl.constexpr, IN_ORDER: tl.constexpr,
    CHUNK: tl.constexpr, STATES: tl.constexpr, TILE: tl.constexpr,
):
    # fmt: on
    sample, group, tile, channel, has_channel = _locate(channels, groups, TILE)
    n = tl.arange(0, STATES).to(tl.int64)
    has_state = (n < states)[:, None] & has_channel[None, :]
    by_state = (sample * channels + channel[None, :]) * states + n[:, None]
    rates = tl.load(A + channel[None, :] * states + n[:, None], has_state, other=0)
    skip = tl.load(D + channel, has_channel, other=0)[None, :]
    bias = tl.load(delta_bias + channel, has_channel, other=0)[None, :]
    later = tl.load(d_last + by_state, has_state, other=0)  # the state's gradient at the next chunk's first step
    d_rates = tl.zeros((STATES, TILE), tl.float32)
    d_skip, d_bias = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    chunks = tl.cdiv(length, CHUNK)
    for done in range(chunks):
        chunk = chunks - 1 - done
        steps = chunk * CHUNK + tl.arange(0, CHUNK)
        at = _positions(order, steps, length, IN_ORDER)
        mask = (steps < length)[:, None] & has_channel[None, :]
        state_mask = (steps < length)[:, None] & (n < states)[None, :]
        x = _load(u, u_strides, sample, channel, at, mask)
        raw = _load(delta, delta_strides, sample, channel, at, mask) + bias
        dt = _step_size(raw, mask, SOFTPLUS)
        b = _load(B + group * B_strides[1], B_strides, sample, n, at, state_mask)[:, :, None]
        c = _load(C + group * C_strides[1], C_strides, sample, n, at, state_mask)[:, :, None]

        # The chunk again, from its saved first state.
        start = ((sample * chunks + chunk) * states + n[:, None]) * channels + channel[None, :]
        decay, drive = tl.exp(dt[:, None, :] * rates[None, :, :]), (dt * x)[:, None, :]
        decays, kept, _new = tl.associative_scan((decay, tl.zeros_like(decay), drive * b), 0, _chain_apart)
        kept += decays * tl.load(starts + start, has_state, other=0)[None, :, :]
        h = kept + drive * b

        d_out = _load(dy, dy_strides, sample, channel, at, mask)
        if GATED:
            gate = _load(z, z_strides, sample, channel, at, mask)
            opened = tl.sigmoid(gate)
            d_gate = d_out * (tl.sum(h * c, 1) + skip * x) * opened * (1 + gate * (1 - opened))
            _store(dz, dz_strides, sample, channel, at, mask, d_gate)
            d_out *= gate * opened
        _store(dC + tile * dC_strides[1], dC_strides, sample, n, at, state_mask, tl.sum(h * d_out[:, None, :], 2))

        # g[t] = d_out[t] C[t] + decay[t + 1] g[t + 1], scanned forwards over the flipped chunk:
        # Triton's own reverse=True is wrong on a GPU for blocks that leave threads spare.
        next_steps = (chunk + 1) * CHUNK - tl.arange(0, CHUNK)
        next_mask = (next_steps < length)[:, None] & has_channel[None, :]
        next_at = _positions(order, next_steps, length, IN_ORDER)
        next_raw = _load(delta, delta_strides, sample, channel, next_at, next_mask) + bias
        next_decay = tl.exp(_step_size(next_raw, next_mask, SOFTPLUS)[:, None, :] * rates[None, :, :])
        decays, g = tl.associative_scan((next_decay, tl.flip(d_out, 0)[:, None, :] * tl.flip(c, 0)), 0, _chain)
        g = tl.flip(g + decays * later[None, :, :], 0)
        later = _row(g, 0, CHUNK)

        _store(dB + tile * dB_strides[1], dB_strides, sample, n, at, state_mask, tl.sum(g * drive, 2))
        d_drive, d_exponent = tl.sum(g * b, 1), g * kept
        d_raw = tl.where(mask, tl.sum(d_exponent * rates[None, :, :], 1) + d_drive * x, 0.0)
        if SOFTPLUS:
            d_raw *= tl.sigmoid(raw)
        _store(ddelta, ddelta_strides, sample, channel, at, mask, d_raw)
        _store(du, du_strides, sample, channel, at, mask, d_drive * dt + d_out * skip)
        d_rates += tl.sum(d_exponent * dt[:, None, :], 0)
        d_skip += tl.sum(d_out * x, 0)
        d_bias += tl.sum(d_raw, 0)
    tl.store(dA + by_state, d_rates, has_state)
    tl.store(dD + sample * channels + channel, d_skip, has_channel)
    tl.store(dbias + sample * channels + channel, d_bias, has_channel)
