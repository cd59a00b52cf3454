"""A run keeps the settings that it began with, whatever the defaults have become."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedaim.data.history import History
from fedaim.data.samples import Dataset
from fedaim.data.stored_samples import store_samples
from fedaim.errors import FedaimError
from fedaim.machine.terminal import log
from fedaim.settings.derived import with_values
from fedaim.settings.file import check_settings
from fedaim.settings.retired import ONLY_STORED
from fedaim.settings.schema import Agreement, Federation
from fedaim.settings.stored import earlier_of, flattened, left_out, with_earlier_values
from fedaim.storage.run_folder import RunFolder

_NOT_STORED = ("faults.", "meteor")  # these do not shape training


def defaults_in(federation: Federation) -> list[str]:
    return [key for key, _, _ in left_out(federation)]


def histories_in(folder: RunFolder) -> dict[str, History]:
    """By client: which data the run began with, so that it is read now as it was then."""
    ids = (folder.description() or {}).get("data", {})
    return {name: History(content_id, samples=folder.samples(name)) for name, content_id in ids.items()}


def keep_samples(folder: RunFolder, datasets: Mapping[str, Dataset]) -> None:
    for name, dataset in datasets.items():
        store_samples(folder.samples(name), dataset)


def agreement_of(folder: RunFolder) -> Agreement:
    """That of a stored run, less its features' files, which run.json knows only by their hashes."""
    source, stored = str(folder.root / "run.json"), (folder.description() or {}).get("settings", {})
    table = with_earlier_values(Agreement, stored, source, whole=False)
    return check_settings(
        Agreement, table | {"features": table["features"] | {"concepts": None, "weights": None}}, source
    )


def as_begun(federation: Federation, folder: RunFolder) -> Federation:
    """A setting that the file leaves out, and left out then, gets the value that it had then."""
    if not (run := folder.description()):
        return federation
    then, were_defaults = flattened(run.get("settings", {})), set(run["defaults"])
    kept = {
        key: value
        for key, value in _values_then(federation, then)
        if (key in were_defaults or key not in then or key in ONLY_STORED) and not key.startswith(_NOT_STORED)
    }
    return _keeping(federation, kept, folder)


def as_continued(federation: Federation, old: RunFolder) -> Federation:
    """What shapes a model and is left out of the file stays as in the run that this one goes on from."""
    if not old.root.is_dir() or not (run := old.description()):
        return federation
    then, before = flattened(run.get("settings", {})), agreement_of(old).clients
    shaping = (pair for pair in _values_then(federation, then) if pair[0].startswith(("features.", "model.")))
    kept = {key: value for key, value in shaping if key in run["defaults"] or key not in then or key in ONLY_STORED}
    for place, client in enumerate(federation.clients):
        peers = [member for member in before if member.task == client.task]
        like = next((member for member in peers if member.name == client.name), peers[0] if peers else client)
        is_default = f"clients.{before.index(like)}.decoder" in run["defaults"] if peers else False
        if is_default and "decoder" not in client.model_fields_set and like.decoder != client.decoder:
            kept[f"clients.{place}.decoder"] = like.decoder
    return _keeping(federation, kept, old)


def _values_then(federation: Federation, then: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Of the settings that the file leaves out, those that were not what their default is now."""
    for key, field, default in left_out(federation):
        earlier = earlier_of(field)
        if (value := then.get(key, earlier.value if earlier else default)) != default:
            yield key, value


def _keeping(federation: Federation, kept: Mapping[str, Any], folder: RunFolder) -> Federation:
    if not kept:
        return federation
    listed = ", ".join(f"{key} = {value!r}" for key, value in kept.items())
    try:
        federation = with_values(federation, kept)
    except FedaimError as error:
        raise FedaimError(
            f"{folder.root}: began with {listed}, which the file leaves out, and which does not fit the rest: {error} "
            "Or name another value in the file."
        ) from None
    log.info("Keeping the settings that %s began with, where the file names none: %s", folder.root, listed)
    return federation
