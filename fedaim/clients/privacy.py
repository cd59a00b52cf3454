"""Differential privacy, applied at the site before anything is sent. There are two kinds.

`privacy.epsilon` protects each group. Two training sets are neighbours if one has all the samples of one group more.
Their messages are at most the algorithm's `group_bound` apart, so each round is one Gaussian mechanism. Under masking
the sites divide the noise. The stated epsilon then holds against a server that follows the protocol, and against any
one other site, as long as the rest add their shares. A second epsilon, for the site's own message, assumes nothing.

`privacy.noise` protects the site's whole data set. Any two data sets give clipped updates at most 2 x clip apart,
whatever the site's private state holds. Nothing is assumed of the server.
"""

import math
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from fedaim.errors import FedaimError
from fedaim.federation.parts import Parts
from fedaim.settings.schema import Agreement, PrivacySettings
from fedaim.storage.checkpoints import Arrays
from fedaim.storage.lineage import Noise
from fedaim.storage.site_record import SiteRecord

WEAK = 10  # an epsilon above this promises little


def noise_of(agreement: Agreement) -> Noise:
    privacy = agreement.privacy
    if not privacy.epsilon:
        return Noise(noise=privacy.noise)
    # Gaussian mechanisms compose exactly: so many rounds are one mechanism with less noise.
    needed = _accounting().get_sigma_gaussian(privacy.epsilon, privacy.delta) * math.sqrt(agreement.rounds)
    masked = [part for part in Parts(agreement) if part.is_masked]
    # One of the sites in the sum may be the reader, who knows its own share.
    sharers = agreement.fewest_in_a_sum(len(masked[0].trainers)) - 1 if masked else 1
    return Noise(noise=0, in_sum=needed, in_message=needed / math.sqrt(sharers))


def clip_and_noise(update: Arrays, settings: PrivacySettings) -> Arrays:
    """For the whole site."""
    if settings.clip is None:
        return update
    norm = math.sqrt(sum(float(np.square(array, dtype=np.float64).sum()) for array in update.values()))
    if not math.isfinite(norm):  # no factor could clip it
        raise FedaimError("Training diverged, so this round's update was not sent. Lower training.learning_rate.")
    factor = min(1.0, settings.clip / max(norm, 1e-30))
    return noised({name: factor * array for name, array in update.items()}, settings.noise * settings.clip)


def noised(arrays: Arrays, deviation: float) -> Arrays:
    # Never from the run's seed: the server knows that, and could subtract the noise.
    generator = np.random.default_rng(secrets.randbits(128))
    return {name: (array + generator.normal(0, deviation, array.shape)).astype("f4") for name, array in arrays.items()}


def _accounting() -> Any:
    try:
        return import_module("dp_accounting")
    except ImportError:
        raise FedaimError(
            "privacy: epsilon is counted by dp-accounting, which is not installed. "
            "Install it, or use Python 3.14 or earlier, where it comes with fedaim."
        ) from None


def epsilon(settings: PrivacySettings, rounds: int, earlier: Iterable[Sequence[float]] = ()) -> float:
    """For the whole site: what `rounds` updates spend, with `earlier` runs' (noise, rounds). No noise: infinite."""
    library = _accounting()
    accountant = library.rdp.RdpAccountant()
    for noise, count in [*earlier, (settings.noise, rounds)]:
        if count:
            accountant.compose(library.GaussianDpEvent(noise / 2), int(count))
    return float(accountant.get_epsilon(settings.delta))


def group_epsilon(delta: float, runs: Iterable[tuple[float, int]]) -> float:
    """For one group, over runs of (noise as a multiple of the bound, rounds)."""
    precision = sum(rounds / noise**2 if noise else math.inf for noise, rounds in runs if rounds)
    if precision in (0, math.inf):
        return precision
    return round(float(_accounting().get_epsilon_gaussian(precision**-0.5, delta)), 6)


@dataclass(frozen=True)
class Spent:
    epsilon: float | None = None  # None: no guarantee
    none_because: str | None = None  # where this run adds noise all the same
    own_message: float | None = None  # against a reader of this site's own message, where the noise is divided


def spent_over(agreement: Agreement, rounds: int, earlier: Sequence[tuple[Noise, int]] = ()) -> Spent:
    """By `rounds` updates, and by earlier runs' noise and updates."""
    privacy, own = agreement.privacy, None
    if not privacy.adds_noise:
        return Spent()
    if any(count and not noise.is_on for noise, count in earlier):
        return Spent(None, "It sent updates without noise in an earlier run")
    if privacy.noise:
        if any(count and not noise.noise for noise, count in earlier):
            return Spent(None, "In an earlier run its noise covered each group, and not its whole data set")
        return Spent(epsilon(privacy, rounds, [(noise.noise or 0, count) for noise, count in earlier]))
    runs = [*earlier, (noise_of(agreement), rounds)]
    # Noise for the whole site covers each of its groups too.
    total = group_epsilon(privacy.delta, [(noise.in_sum or (noise.noise or 0) / 2, count) for noise, count in runs])
    if any(noise.in_message < noise.in_sum for noise, _ in runs):
        own = group_epsilon(
            privacy.delta, [(noise.in_message or (noise.noise or 0) / 2, count) for noise, count in runs]
        )
    return Spent(total, None, own)


def total_spent(agreement: Agreement, rounds: int, record: SiteRecord) -> Spent:
    """With the earlier runs of a site's record."""
    if agreement.privacy.adds_noise and not record.is_spending_known:
        return Spent(None, "What it sent in earlier runs is not fully known")
    return spent_over(agreement, rounds, [(run, run.updates) for run in record.runs])


def described(
    spent: Spent, privacy: PrivacySettings, unit: str = "group, such as a patient, or else each image"
) -> str:
    """Completes "... epsilon"."""
    assert spent.epsilon is not None
    text = f"= {spent.epsilon:.3g} at delta = {privacy.delta:g}. The protected unit is "
    text += f"each {unit}." if privacy.epsilon else "its whole data set."
    if spent.own_message:
        text += f" Against someone who saw its own message unmasked, epsilon is {spent.own_message:.3g}."
    return text + f" Above {WEAK}, the guarantee is weak." * (spent.epsilon > WEAK)


def forecast(agreement: Agreement) -> tuple[str, bool] | None:
    """What a whole run spends, and whether that is weak. None without noise."""
    if (spent := spent_over(agreement, agreement.rounds)).epsilon is None:
        return None
    return f"In this run a site spends epsilon {described(spent, agreement.privacy)}", spent.epsilon > WEAK


def spending(
    name: str, agreement: Agreement, rounds: int, record: SiteRecord, has_groups: bool
) -> tuple[float | None, list[str]]:
    """Epsilon, if one holds, and what a report says of it."""
    spent = total_spent(agreement, rounds, record)
    if spent.epsilon is None:
        return None, [f"For {name}'s data no epsilon holds. {spent.none_because}."] if spent.none_because else []
    unit = "group" if has_groups else "image, and not each patient: not every sample has a `group`"
    scope = ", earlier runs included," if record.runs else ""
    return spent.epsilon, [
        f"{name}'s updates{scope} spent epsilon {described(spent, agreement.privacy, unit)} "
        "Its own model is trained without noise, and is not covered."
    ]
