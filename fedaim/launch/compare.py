"""Trains every arm of a comparison, each in a run folder of its own, reusing those that have finished."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from fedaim.data.federation import load_datasets
from fedaim.data.overlap import find_overlaps
from fedaim.data.samples import Dataset
from fedaim.errors import FedaimError
from fedaim.eval.assessment import group_numbers
from fedaim.eval.comparison import Comparison, by_metric
from fedaim.eval.intervals import too_few
from fedaim.eval.report import write_comparisons, write_page, write_run_report
from fedaim.eval.results import ClientResult
from fedaim.launch.clips import suited_to_clips
from fedaim.launch.contributions import contributions, teachers_in
from fedaim.launch.cross_testing import on_test_sets
from fedaim.launch.embedded import identity, log_notes, train_federated
from fedaim.launch.pooled import train_pooled
from fedaim.launch.resuming import as_begun, defaults_in, histories_in, keep_samples
from fedaim.launch.withdrawal import clear_withdrawn
from fedaim.launch.workers import side_by_side
from fedaim.machine.terminal import log
from fedaim.models.families import check_encoder, family_of, open_features
from fedaim.models.seam import Arm
from fedaim.settings import derived
from fedaim.settings.schema import Agreement, Federation
from fedaim.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Job:
    """One run of a comparison: an arm, or one client's share of an arm in which each trains alone."""

    arm: str
    plan: Agreement
    datasets: Mapping[str, Dataset]
    folder: RunFolder

    @property
    def is_finished(self) -> bool:
        return all(self.folder.result(member.name).exists() for member in self.plan.clients)

    def __call__(self) -> list[ClientResult]:
        if self.arm != "pooled":
            # The comparison's own folder has the samples.
            bare = {name: replace(dataset, settings=None) for name, dataset in self.datasets.items()}
            return train_federated(self.plan, bare, self.folder)
        with self.folder.claim(identity("pooled", self.plan, self.datasets)):
            if self.is_finished:
                return [ClientResult.load(self.folder.result(member.name)) for member in self.plan.clients]
            return train_pooled(self.plan, self.datasets, self.folder)

    def __str__(self) -> str:
        alone = f", {self.plan.clients[0].name}" if self.arm not in ("federated", "pooled") else ""
        return f"Seed {self.plan.seed}: {self.arm}{alone}"


def compare(
    federation: Federation,
    out: Path,
    seeds: int,
    quick: bool = False,
    ablation: bool = False,
    jobs: int | None = None,
    with_contributions: bool = False,
) -> list[Comparison]:
    folder, defaults = RunFolder(out), defaults_in(federation)
    federation = as_begun(federation, folder)
    if folder.description() is None:
        check_encoder(federation, federation.clients)
    datasets = load_datasets(federation, histories_in(folder))
    agreement = (federation if folder.description() else suited_to_clips(federation, datasets)).agreement()
    if with_contributions:
        teachers_in(agreement)
    for name, dataset in list(datasets.items())[: 1 if federation.partition else None]:  # parts share a test split
        check_comparable(name, dataset)
    clear_withdrawn(datasets)
    with folder.claim(identity("comparison", agreement, datasets), defaults):
        keep_samples(folder, datasets)
        every = [
            job
            for seed in range(agreement.seed, agreement.seed + seeds)
            for job in _jobs(derived.for_comparison(agreement, seed), datasets, out, quick, ablation)
        ]
        if due := [job for job in every if not job.is_finished]:
            log.info("%d of %d runs are still to train.", len(due), len(every))
            for name, features in open_features(agreement, agreement.clients).items():
                features.prepare(datasets[name])
            side_by_side(sorted(due, key=lambda job: -len(job.plan.clients)), jobs)  # the longest first
        results: dict[str, dict[str, list[ClientResult]]] = {name: defaultdict(list) for name in datasets}
        for job in every:
            job.folder.check(identity("pooled" if job.arm == "pooled" else "run", job.plan, job.datasets))
            found = [ClientResult.load(job.folder.result(member.name)) for member in job.plan.clients]
            for result in found:
                results[result.name][job.arm].append(result)
            if any(result.kept_alone for result in found):  # the pages that release 0.2 wrote there hide it
                write_run_report(job.folder, job.plan, found, find_overlaps(datasets))
        comparisons = [Comparison.of(by_arm) for by_arm in results.values()]
        _test_elsewhere(comparisons, [job for job in every if job.plan.seed == agreement.seed], datasets)
        if with_contributions:
            by_site = contributions(agreement, datasets, [job.folder for job in every if job.arm == "federated"])
            for comparison in comparisons:
                comparison.contributions.update(by_site.get(comparison.name, {}))
        federated = [by_arm["federated"][0] for by_arm in results.values()]
        log_notes(federated)
        write_comparisons(folder, comparisons)
        write_page(folder, agreement, federated, find_overlaps(datasets), comparisons)
    return comparisons


def _test_elsewhere(comparisons: list[Comparison], jobs: list[Job], datasets: Mapping[str, Dataset]) -> None:
    trained = [(job, member) for job in jobs if job.arm in ("alone", "federated") for member in job.plan.clients]
    for group in (group for group in by_metric(comparisons).values() if len(group) > 1):
        named = {comparison.name: comparison for comparison in group}
        alike = [(job, member) for job, member in trained if member.name in named]
        found = on_test_sets([(member, job.folder) for job, member in alike], {name: datasets[name] for name in named})
        for (job, member), scores in zip(alike, found, strict=True):
            named[member.name].on_test_sets[job.arm] = scores


def check_comparable(name: str, dataset: Dataset) -> None:
    if len(dataset.images("test")) < 2 or not dataset.splits["test"][0].references:
        raise FedaimError(f"client {name}: a comparison needs two or more test images with references.")
    if reason := too_few(len(dataset.images("test")), group_numbers(dataset.splits["test"])):
        log.warning("%s will get no verdict: %s.", name, reason)


def _jobs(plan: Agreement, datasets: Mapping[str, Dataset], out: Path, quick: bool, ablation: bool) -> Iterator[Job]:
    runs = out / "runs" / f"seed-{plan.seed}"
    for member in plan.clients:
        arms = family_of(member.entry).arms.items()
        solo = {name: arm for name, arm in arms if (ablation if arm.is_ablation else not quick)}
        solo["alone"] = Arm({})
        for name, arm in solo.items():
            own, changed = {member.name: datasets[member.name]}, derived.with_values(member, arm.client)
            yield Job(name, derived.alone(plan, changed, arm.changes), own, RunFolder(runs / name / member.name))
    yield Job("federated", plan, datasets, RunFolder(runs / "federated"))
    if not quick:
        yield Job("pooled", derived.without_sharing(plan), datasets, RunFolder(runs / "pooled"))
