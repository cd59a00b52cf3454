"""Loads every client's data for a federation that runs on one machine."""

from collections.abc import Mapping
from dataclasses import replace

from fedaim.data.dataset import load_dataset
from fedaim.data.history import History
from fedaim.data.overlap import find_overlaps
from fedaim.data.partition import divide
from fedaim.data.samples import Dataset
from fedaim.data.skips import log_skipped
from fedaim.errors import FedaimError
from fedaim.federation.overlap import check_topology
from fedaim.machine.terminal import log
from fedaim.settings.schema import Federation


def load_datasets(federation: Federation, histories: Mapping[str, History] | None = None) -> dict[str, Dataset]:
    datasets = {}
    for client in federation.clients[: 1 if federation.partition else None]:
        try:
            datasets[client.name] = load_dataset(
                client, None if federation.partition else (histories or {}).get(client.name)
            )
        except FedaimError as error:
            raise FedaimError(f"client {client.name}: {error}") from None
        log_skipped(client.name, datasets[client.name].skipped)
    if federation.partition:
        parts = divide(datasets[federation.clients[0].name], federation.partition, federation.seed)
        datasets = {
            client.name: replace(part, settings=None) for client, part in zip(federation.clients, parts, strict=True)
        }
    overlaps = find_overlaps(datasets)
    for overlap in overlaps:
        (log.warning if overlap.spoils_scores else log.info)("%s", overlap)
    check_topology(federation, overlaps)
    return datasets
