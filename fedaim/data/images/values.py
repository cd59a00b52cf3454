"""The one rule from measured values to pixels, whatever the format.

What is padding, no-data or not a number is black. The rest goes through the user's window, or else the file's own,
or else a range that a few stray values do not stretch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedaim.data.images.decoding import CT_WITHOUT_WINDOW, VIEWED
from fedaim.settings.view import View

Curve = Callable[[np.ndarray], np.ndarray]  # values > 0 for black to 1 for white
_STRIP_VALUES, _SAMPLE_VALUES = 2_000_000, 200_000
# Of each pair: without this percentage at either end, a value so many spans beyond the rest is a stray.
_STRAYS = ((0.5, 2), (5, 100))
# Radar, and land under a few clouds, have a long tail. Where all but this percentage at either end would get less than
# this share of the range, it gets all of it.
_TAIL, _SQUEEZED = 2, 0.2
_USUAL_FILLS = (-(2**31), -99999, -32768, -32767, -9999, -999, 32767, 65535)  # no-data that files often do not declare
_HUGE = 1e30  # likewise, in floating point
_CT_RANGE = (-1000.0, 1000.0)  # air to bone


@dataclass(frozen=True)
class Measured:
    stored: np.ndarray  # any shape; all of it gets one range, so that frames and colours can be compared
    measure: Callable[[np.ndarray], np.ndarray] = np.asarray  # a part of it in physical units, NaN where it has none
    own: Curve | None = None  # the file's window
    is_picture: bool = False  # of 8 bits that are meant to be shown as they are
    is_inverse: bool = False  # the lowest value is white

    def strips(self) -> Iterator[np.ndarray]:
        """Flat, and a few at a time, since a large image would not fit in memory as floats."""
        flat = self.stored.reshape(-1)
        for start in range(0, flat.size, _STRIP_VALUES):
            with np.errstate(all="ignore"):
                yield self.measure(flat[start : start + _STRIP_VALUES]).astype(np.float64, copy=False)


def to_pixels(values: Measured, view: View) -> tuple[np.ndarray, list[str]]:
    """8 bits in the same shape, and remarks."""
    remarks = [VIEWED]
    if view.window and not values.is_picture:
        centre, width = view.window
        curve = linear(centre - width / 2, centre + width / 2)
    elif values.own or values.is_picture:
        curve, remarks = values.own or linear(0, 255), []
    elif view.is_earlier:
        curve = linear(*_ends(values, -np.inf, np.inf))
    elif _is_ct(sample := _sample(values)):
        curve, remarks = linear(*_CT_RANGE), [VIEWED, CT_WITHOUT_WINDOW]
    else:
        curve = linear(*_robust_range(values, sample))
    pixels, start = np.empty(values.stored.size, np.uint8), 0
    for strip in values.strips():
        is_known = np.abs(strip) < (np.inf if view.is_earlier else _HUGE)
        levels = (255 * curve(np.where(is_known, strip, 0)).clip(0, 1)).round()
        pixels[start : (start := start + strip.size)] = (255 - levels if values.is_inverse else levels) * is_known
    return pixels.reshape(values.stored.shape), remarks


def linear(low: float, high: float) -> Curve:
    return lambda values: (values - low) / (high - low or 1)


def without(fills: Sequence[float]) -> Callable[[np.ndarray], np.ndarray]:
    """A `measure` for files that say which stored values are no data."""

    def measure(stored: np.ndarray) -> np.ndarray:
        known = np.array(fills, stored.dtype if stored.dtype.kind == "f" else float)  # rounded as the file's are
        return np.where(np.isin(stored, known), np.nan, stored)

    return measure


def _sample(values: Measured) -> np.ndarray:
    """Sorted, and without what is no data."""
    step, rng = max(1, values.stored.size // _SAMPLE_VALUES), np.random.default_rng(0)
    known = (strip[np.abs(strip) < _HUGE] for strip in values.strips())
    # Not at even steps, which could fall on one column or one colour.
    sample = np.sort(np.concatenate([s if step == 1 else rng.choice(s, -(-s.size // step)) for s in known]))
    rest = sample[~np.isin(sample, _USUAL_FILLS)]
    if rest.size and (span := rest[-1] - rest[0]):
        return sample[(sample >= rest[0] - 10 * span) & (sample <= rest[-1] + 10 * span)]
    return sample


def _is_ct(sample: np.ndarray) -> bool:
    """Mostly air and soft tissue, in Hounsfield units. Scanners fill the corners with less than air."""
    inside = sample[sample > -1100]
    air, between, tissue = np.histogram(inside, [-1100, -700, -200, 200])[0]
    are_two_peaks = min(air, tissue) > max(between, 0.05 * inside.size)
    return bool(are_two_peaks and air + tissue > 0.6 * inside.size and inside[0] < -900)


def _robust_range(values: Measured, sample: np.ndarray) -> tuple[float, float]:
    """Darkest to brightest, strays and long tails aside."""
    if not sample.size:
        return 0, 1
    if sample[0] >= 0 and 0 < sample[-1] < 2**16 and not (sample % 257).any():
        return 0, 2**16 - 1  # an 8-bit picture, widened
    least, most = -_HUGE, _HUGE
    for percent, reach in (*_STRAYS, (0, 10)):
        low, high = np.percentile(sample, [percent, 100 - percent])
        if high > low:
            least, most = max(least, low - reach * (high - low)), min(most, high + reach * (high - low))
    low, high = _ends(values, least, most)
    start, stop = np.percentile(sample, [_TAIL, 100 - _TAIL])
    if 0 < stop - start < _SQUEEZED * (high - low):
        return start, stop
    return (low, high) if high > low or high <= 0 else (0, white_for(high))


def _ends(values: Measured, least: float, most: float) -> tuple[float, float]:
    inside = (strip[(strip > least) & (strip < most)] for strip in values.strips())
    ends = [float(end) for strip in inside if strip.size for end in (strip.min(), strip.max())] or [0.0]
    return min(ends), max(ends)


def white_for(brightest: float) -> float:
    """By the bits that it needs. Scanners often fill only 10 or 12 of 16."""
    return next((2**bits - 1 for bits in (1, 8, 10, 12, 14, 16) if brightest < 2**bits), brightest)
