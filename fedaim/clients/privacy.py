"""Differential privacy, applied at the site before anything is sent.

The protected unit is the site's whole data set. Any two data sets give clipped updates at most 2 x clip
apart, whatever the site's private state holds, so each round is one Gaussian mechanism of that sensitivity.
Nothing is assumed of the server.
"""

import math
import secrets
from collections.abc import Iterable, Sequence

import numpy as np

from fedaim.errors import FedaimError
from fedaim.settings.schema import PrivacySettings
from fedaim.storage.checkpoints import Arrays
from fedaim.storage.site_record import SiteRecord


def clip_and_noise(update: Arrays, settings: PrivacySettings) -> Arrays:
    if settings.clip is None:
        return update
    norm = math.sqrt(sum(float(np.square(array, dtype=np.float64).sum()) for array in update.values()))
    if not math.isfinite(norm):  # no factor could clip it
        raise FedaimError("Training diverged, so this round's update was not sent. Lower training.learning_rate.")
    factor = min(1.0, settings.clip / max(norm, 1e-30))
    # Never from the run's seed: the server knows that, and could subtract the noise.
    generator = np.random.default_rng(secrets.randbits(128))
    return {
        name: (factor * array + generator.normal(0, settings.noise * settings.clip, array.shape)).astype("f4")
        for name, array in update.items()
    }


def epsilon(settings: PrivacySettings, rounds: int, earlier: Iterable[Sequence[float]] = ()) -> float:
    """What `rounds` updates spend at `settings.delta`, with `earlier` runs' (noise, rounds). No noise: infinite."""
    try:
        from dp_accounting import GaussianDpEvent, rdp
    except ImportError:
        raise FedaimError(
            "privacy.noise: epsilon is counted by dp-accounting, which is not installed. "
            "Install it, or use Python 3.14 or earlier, where it comes with fedaim."
        ) from None

    accountant = rdp.RdpAccountant()
    for noise, count in [*earlier, (settings.noise, rounds)]:
        if count:
            accountant.compose(GaussianDpEvent(noise / 2), int(count))
    return float(accountant.get_epsilon(settings.delta))


def total_spent(settings: PrivacySettings, rounds: int, record: SiteRecord) -> tuple[float | None, str | None]:
    """Epsilon over `rounds` updates and the record's earlier runs. Or, where this run adds noise, why none holds."""
    if not settings.noise:
        return None, None
    if not record.is_spending_known:
        return None, "What it sent in earlier runs is not fully known"
    if math.isinf(spent := epsilon(settings, rounds, [(run.noise, run.updates) for run in record.runs])):
        return None, "It sent updates without noise in an earlier run"
    return spent, None


def spending(name: str, settings: PrivacySettings, rounds: int, record: SiteRecord) -> tuple[float | None, list[str]]:
    """Epsilon, if one holds, and what a report says of it."""
    spent, reason = total_spent(settings, rounds, record)
    if spent is None:
        return None, [f"For {name}'s data no epsilon holds. {reason}."] if reason else []
    scope = ", earlier runs included" if record.runs else ""
    return spent, [
        f"{name}'s updates spent epsilon = {spent:.3g} at delta = {settings.delta:g}{scope}. "
        "The protected unit is its whole data set."
    ]
