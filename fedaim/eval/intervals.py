"""How far a score could move with another choice of test images."""

from collections.abc import Sequence

import numpy as np

from fedaim.eval.pages import counted

Interval = tuple[float, float]
# Each test image's summed score, and its number of samples.
ByImage = Sequence[tuple[float, int]] | np.ndarray
FEWEST_GROUPS = 10  # with fewer, a bootstrap is far too sure of itself
_DRAWN_AT_ONCE = 1_000_000


def bootstrap(by_image: ByImage, resamples: int = 2_000) -> Interval:
    """The 95% interval of the mean score. Images are drawn, as questions about one image are not independent."""
    totals, counts = np.asarray(by_image, dtype=float).T
    generator, means = np.random.default_rng(0), []
    rows = max(1, _DRAWN_AT_ONCE // len(totals))
    for done in range(0, resamples, rows):
        draws = generator.integers(len(totals), size=(min(rows, resamples - done), len(totals)))
        means.append(totals[draws].sum(axis=1) / counts[draws].sum(axis=1))
    low, high = np.percentile(np.concatenate(means), [2.5, 97.5])
    return float(low), float(high)


def by_group(by_image: ByImage, groups: Sequence[int]) -> np.ndarray:
    """Nor are one patient's images independent, so a group counts as one image. `groups` numbers each image's."""
    rows = np.asarray(by_image, dtype=float).reshape(-1, 2)
    return np.stack([np.bincount(groups, column) for column in rows.T], axis=1) if groups else rows


def interval_of(by_image: ByImage, groups: Sequence[int] = ()) -> Interval | None:
    """None for too few groups, or if all have one score: the draws would claim a certainty that is not there."""
    sums = by_group(by_image, groups)
    return bootstrap(sums) if len(sums) >= FEWEST_GROUPS and np.ptp(sums[:, 0] / sums[:, 1]) > 1e-9 else None


def too_few(images: int, groups: Sequence[int] = ()) -> str | None:
    """Why a test split can have no interval, if it cannot. It completes "There is no interval: ..."."""
    count = len(set(groups)) or images
    if count >= FEWEST_GROUPS:
        return None
    held = counted(images, "image")
    if count < images:
        held += f" from only {counted(count, 'group')} (such as {'a patient' if count == 1 else 'patients'})"
    return f"its test split has {'only ' * (count == images)}{held}, and {FEWEST_GROUPS} or more are needed"
