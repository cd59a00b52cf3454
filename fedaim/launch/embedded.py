"""Runs a whole federation in this process."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from fedaim.clients.site import Site
from fedaim.data.federation import load_datasets
from fedaim.data.overlap import find_overlaps
from fedaim.data.samples import Dataset
from fedaim.eval.report import write_run_report
from fedaim.eval.results import ClientResult
from fedaim.errors import FedaimError
from fedaim.eval.spread import merged
from fedaim.federation.protocol import terms
from fedaim.launch.going_on import Origin, find_origin
from fedaim.launch.kept_backbone import with_kept_backbone
from fedaim.launch.resuming import as_begun, as_continued, defaults_in
from fedaim.launch.withdrawal import clear_withdrawn
from fedaim.machine.terminal import log
from fedaim.models.families import open_features
from fedaim.settings.schema import Agreement, Federation
from fedaim.storage.run_folder import RunFolder
from fedaim.transport.client_app import build_client_app
from fedaim.transport.local_grid import LocalGrid
from fedaim.transport.server_app import build_server_app


def run_federation(
    federation: Federation, out: Path, old: Path | None = None, forget: Sequence[str] = ()
) -> list[ClientResult]:
    folder, defaults = RunFolder(out), defaults_in(federation)
    if old and federation.partition:  # a patient who moved would be missing from the new site's record
        raise FedaimError("--from: [partition] deals the data out anew, so it cannot go on from a run. Remove one.")
    is_new = folder.description() is None
    federation = as_continued(federation, RunFolder(old)) if old and is_new else as_begun(federation, folder)
    folder.check({"kind": "run", "settings": terms(federation)})
    origin = find_origin(folder, old, "run", federation, [client.name for client in federation.clients], forget)
    datasets = load_datasets(federation, origin.histories(folder))
    clear_withdrawn(datasets, [origin.records[name] for name in forget if name in origin.records])
    results = train_federated(federation.agreement(), datasets, folder, defaults, origin)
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
) -> list[ClientResult]:
    """Start, resume, or only read the results of a run that has finished."""
    features = open_features(with_kept_backbone(agreement, folder, origin), agreement.clients)
    with (origin or Origin()).claim(folder, identity("run", agreement, datasets), defaults):
        paths = [folder.result(member.name) for member in agreement.clients]
        if not all(path.exists() for path in paths):
            sites = [Site(agreement, m, datasets[m.name], features[m.name], folder) for m in agreement.clients]
            grid = LocalGrid({site.member.name: build_client_app(site, _raise) for site in sites})
            grid.serve(build_server_app(agreement, grid.nodes, folder.server))
        results = [ClientResult.load(path) for path in paths]
        write_run_report(folder, agreement, results, find_overlaps(datasets))
    return results


def log_notes(results: Sequence[ClientResult]) -> None:
    for note in merged((one.name, note) for one in results for note in (*one.warnings, *one.notes, *one.cautions)):
        log.warning("%s", note)


def _raise(error: Exception) -> NoReturn:
    """Every site here belongs to the user who started the run, so a failure stops it, with its cause."""
    raise error
