"""Trains every arm of a comparison, each in a run folder of its own, reusing those that have finished."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from fedaim.data.federation import load_datasets
from fedaim.data.overlap import find_overlaps
from fedaim.data.samples import Dataset
from fedaim.errors import FedaimError
from fedaim.eval.comparison import Comparison
from fedaim.eval.report import write_comparisons, write_page
from fedaim.eval.results import ClientResult
from fedaim.launch.embedded import identity, train_federated
from fedaim.launch.pooled import train_pooled
from fedaim.machine.terminal import log
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement, Federation, PrivacySettings, StrategySettings
from fedaim.storage.run_folder import RunFolder

# The arms in which a client trains by itself, and how each changes the model.
SOLO_ARMS: dict[str, dict[str, object]] = {
    "baseline": {"aligning": False, "integrating": False, "encoder": "none"},
    "aligning": {"aligning": True, "integrating": False},
    "integrating": {"aligning": False, "integrating": True},
    "alone": {},
}
ARMS = (*SOLO_ARMS, "federated", "pooled")


def compare(federation: Federation, out: Path, seeds: int, arms: Collection[str]) -> list[Comparison]:
    datasets, folder = load_datasets(federation), RunFolder(out)
    for name, dataset in datasets.items():
        check_comparable(name, dataset)
    agreement = federation.agreement()
    results: dict[str, dict[str, list[ClientResult]]] = defaultdict(lambda: defaultdict(list))
    with folder.claim(identity("comparison", agreement, datasets)):
        for seed in range(agreement.seed, agreement.seed + seeds):
            plan = agreement.model_copy(update={"seed": seed, "meteor": False})
            for arm in (arm for arm in ARMS if arm in arms):
                log.info("Seed %d: %s", seed, arm)
                for result in _train_arm(arm, plan, datasets, out / "runs" / f"seed-{seed}" / arm):
                    results[result.name][arm].append(result)
        comparisons = [Comparison.of(by_arm) for by_arm in results.values()]
        federated = [by_arm["federated"][0] for by_arm in results.values()]
        write_comparisons(folder, comparisons)
        write_page(folder, agreement, federated, find_overlaps(datasets), comparisons)
    return comparisons


def check_comparable(name: str, dataset: Dataset) -> None:
    if len(dataset.images("test")) < 2 or not dataset.splits["test"][0].references:
        raise FedaimError(f"client {name}: a comparison needs two or more test images with references.")


def _train_arm(arm: str, plan: Agreement, datasets: Mapping[str, Dataset], out: Path) -> list[ClientResult]:
    if arm == "federated":
        return train_federated(plan, datasets, RunFolder(out))
    if arm != "pooled":
        return [train_solo(arm, plan, m, datasets[m.name], out / m.name) for m in plan.clients]
    plan, folder = _without_sharing(plan), RunFolder(out)
    with folder.claim(identity("pooled", plan, datasets)):
        paths = [folder.result(member.name) for member in plan.clients]
        if all(path.exists() for path in paths):
            return [ClientResult.load(path) for path in paths]
        return train_pooled(plan, datasets, folder)


def train_solo(arm: str, plan: Agreement, member: Member, dataset: Dataset, out: Path) -> ClientResult:
    """A federation of one: the same code, steps, schedule and choice of the best round."""
    changes = {"topology": "hfl", "clients": (member,), "model": plan.model.model_copy(update=SOLO_ARMS[arm])}
    solo = _without_sharing(plan.model_copy(update={**changes, "meteor": False}))
    return train_federated(solo, {member.name: dataset}, RunFolder(out))[0]


def _without_sharing(plan: Agreement) -> Agreement:
    """Noise, compression and a public vocabulary are prices of joining; the other arms do not pay them."""
    clients = tuple(member.model_copy(update={"share_decoder": False}) for member in plan.clients)
    return plan.model_copy(update={"clients": clients, "strategy": StrategySettings(), "privacy": PrivacySettings()})
