"""Runs a whole federation in this process."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fedaim.clients.site import Site
from fedaim.data.federation import load_datasets
from fedaim.data.overlap import find_overlaps
from fedaim.data.samples import Dataset
from fedaim.errors import FedaimError
from fedaim.eval.report import write_run_report
from fedaim.eval.results import ClientResult
from fedaim.eval.spread import merged
from fedaim.federation.parts import Parts
from fedaim.federation.protocol import terms
from fedaim.launch.clips import suited_to_clips
from fedaim.launch.going_on import Origin, find_origin
from fedaim.launch.kept_backbone import with_kept_backbone
from fedaim.launch.resuming import as_begun, as_continued, defaults_in, keep_samples
from fedaim.launch.site_pool import SitePool
from fedaim.launch.withdrawal import clear_withdrawn
from fedaim.machine.terminal import log
from fedaim.models.families import check_encoder, open_features
from fedaim.server.coordinator import OnRound
from fedaim.server.sampling import Sampler
from fedaim.settings.schema import Agreement, Federation
from fedaim.storage.run_folder import RunFolder
from fedaim.transport.local_grid import LocalGrid
from fedaim.transport.server_app import build_server_app
from fedaim.transport.strategies import check_strategy


def run_federation(
    federation: Federation,
    out: Path,
    old: Path | None = None,
    forget: Sequence[str] = (),
    on_round: OnRound | None = None,
) -> list[ClientResult]:
    folder, defaults = RunFolder(out), defaults_in(federation)
    if old and federation.partition:  # a patient who moved would be missing from the new site's record
        raise FedaimError("--from: [partition] deals the data out anew, so it cannot go on from a run. Remove one.")
    is_new = folder.description() is None
    federation = as_continued(federation, RunFolder(old)) if old and is_new else as_begun(federation, folder)
    folder.check({"kind": "run", "settings": terms(federation)})
    if is_new and not old:
        check_encoder(federation, federation.clients)
    origin = find_origin(folder, old, "run", federation, [client.name for client in federation.clients], forget)
    datasets = load_datasets(federation, origin.histories(folder))
    if is_new and not old:
        federation = suited_to_clips(federation, datasets)
    clear_withdrawn(datasets, [origin.records[name] for name in forget if name in origin.records])
    results = train_federated(federation.agreement(), datasets, folder, defaults, origin, on_round)
    log_notes(results)
    return results


def identity(kind: str, agreement: Agreement, datasets: Mapping[str, Dataset]) -> dict[str, Any]:
    data = {name: dataset.content_id() for name, dataset in datasets.items()}
    return {"kind": kind, "settings": terms(agreement), "data": data}


def train_federated(
    agreement: Agreement,
    datasets: Mapping[str, Dataset],
    folder: RunFolder,
    defaults: Sequence[str] = (),
    origin: Origin | None = None,
    on_round: OnRound | None = None,
) -> list[ClientResult]:
    """Start, resume, or only read the results of a run that has finished."""
    features = open_features(with_kept_backbone(agreement, folder, origin), agreement.clients)
    members = {member.name: member for member in agreement.clients}
    check_strategy(agreement)

    def open_site(name: str) -> Site:
        return Site(agreement, members[name], datasets[name], features[name], folder)

    with (origin or Origin()).claim(folder, identity("run", agreement, datasets), defaults):
        keep_samples(folder, datasets)
        paths = [folder.result(member.name) for member in agreement.clients]
        if not all(path.exists() for path in paths):
            pool = SitePool(open_site, room := Sampler(agreement, Parts(agreement)).size)
            for name in list(members)[:room]:
                pool.load(name)
            grid = LocalGrid({name: partial(pool.answer, name) for name in members})
            grid.serve(build_server_app(agreement, grid.nodes, folder.server, on_round=on_round))
        results = [ClientResult.load(path) for path in paths]
        write_run_report(folder, agreement, results, find_overlaps(datasets))
    return results


def log_notes(results: Sequence[ClientResult]) -> None:
    for note in merged((one.name, note) for one in results for note in (*one.warnings, *one.notes, *one.cautions)):
        log.warning("%s", note)
