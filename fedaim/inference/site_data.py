"""The data that a model was trained on, read again through its federation's file or its site's."""

from pathlib import Path

from fedaim.data.dataset import load_dataset
from fedaim.data.history import History
from fedaim.data.samples import Dataset
from fedaim.errors import FedaimError
from fedaim.settings.base import Task
from fedaim.settings.data import DataSettings
from fedaim.settings.file import check_settings, load_federation, read_toml
from fedaim.storage.run_folder import RunFolder
from fedaim.storage.site_record import SiteRecord

_NOT_OF_DATA = ("name", "decoder", "language_model", "backbone", "text_encoder")  # keys of a site's file


def site_dataset(folder: Path, task: Task, file: Path, must_match: bool = False) -> Dataset:
    """With the splits of the model's run, if `folder` lies in it."""
    folder = folder.resolve()
    run, name = RunFolder(folder.parent.parent), folder.name
    trained_on = (run.description() or {}).get("data", {}).get(name) if folder == run.model(name) else None
    if must_match and not trained_on:
        raise FedaimError(
            f"{folder}: is not in its run folder, which alone can tell whether {file} names its training data. "
            "Name the run's clients/NAME folder, or leave --data out."
        )
    record = SiteRecord.of(run, name) if trained_on else SiteRecord()
    dataset = load_dataset(_settings(file, name, task), History(trained_on, record.files, record.groups))
    if must_match and dataset.content_id() != trained_on:
        raise FedaimError(
            f"{file}: {name}'s data is not what the model was trained on. Put the earlier data back, or train "
            f"again with --from {run.root} and export that model."
        )
    return dataset


def _settings(file: Path, name: str, task: Task) -> DataSettings:
    table = {key.lower(): value for key, value in read_toml(file).items()}
    if "clients" not in table:
        own = {key: value for key, value in table.items() if key.replace("-", "_") not in _NOT_OF_DATA}
        return check_settings(DataSettings, {"task": task, **own}, str(file), file.absolute().parent)
    clients = {client.name: client for client in load_federation(file).clients}
    if name not in clients and len(clients) > 1:
        raise FedaimError(
            f"{file}: has no client named {name}. Give the model's folder its client's name: {', '.join(clients)}."
        )
    return clients.get(name) or next(iter(clients.values()))
