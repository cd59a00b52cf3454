"""Settings that follow from the user's: those of a comparison's arms, of one site, and of a resumed run."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from fedaim.settings.base import Settings
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement, PrivacySettings, StrategySettings

S = TypeVar("S", bound=Settings)


def for_comparison(plan: Agreement, seed: int) -> Agreement:
    """METEOR is slow, and no comparison uses it."""
    return plan.replace(seed=seed, meteor=False)


def without_sharing(plan: Agreement) -> Agreement:
    """Noise, compression and a public vocabulary are prices of joining; the other arms do not pay them."""
    clients = tuple(member.replace(share_decoder=False) for member in plan.clients)
    privacy = PrivacySettings(secure_aggregation=False)
    return plan.replace(clients=clients, strategy=StrategySettings(), privacy=privacy)


def alone(plan: Agreement, member: Member, model_changes: Mapping[str, Any] | None = None) -> Agreement:
    """A federation of one: the same code, steps and schedule, and the same choices on validation."""
    return without_sharing(plan).replace(
        topology="hfl",
        meteor=False,
        clients=(member.replace(share_decoder=False),),
        model=plan.model.replace(**model_changes or {}),
    )


def with_members_of(plan: Agreement, other: Agreement) -> Agreement:
    return plan.replace(topology=other.topology, clients=other.clients)


def with_models_at(plan: Agreement, folders: Mapping[str, Path]) -> Agreement:
    """`folders` is by key of [features]."""
    return plan.replace(features=plan.features.replace(**{key: str(folder) for key, folder in folders.items()}))


def with_values(settings: S, values: Mapping[str, Any]) -> S:
    """`values` has keys such as "model.width" and "clients.0.decoder"."""
    changes: dict[str, Any] = {}
    inside: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in values.items():
        head, _, rest = key.partition(".")
        (inside[head] if rest else changes)[rest or head] = value
    for head, inner in inside.items():
        table = getattr(settings, head)
        if isinstance(table, tuple):
            changes[head] = tuple(with_values(one, _under(f"{place}.", inner)) for place, one in enumerate(table))
        else:
            changes[head] = with_values(table, inner)
    return settings.replace(**changes) if changes else settings


def _under(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
