"""A run keeps the revision of the backbone that it, or the run that it goes on from, was trained on."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fedaim.errors import FedaimError
from fedaim.features import hub
from fedaim.features.pretrained import as_trained
from fedaim.launch.going_on import Origin
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import saved_values
from fedaim.storage.run_folder import RunFolder


def with_kept_backbone(agreement: Agreement, folder: RunFolder, origin: Origin | None = None) -> Agreement:
    """Only for opening features: the agreed name stays as it is."""
    name = agreement.features.backbone
    if "/" not in name or Path(name).is_absolute():
        return agreement
    keys = list(_trained_on(agreement, folder, origin or Origin()))
    if key := next(filter(None, keys), None):
        name = as_trained(name, key)
    elif keys and (commit := hub.commit_of_first_release(name)):
        name = f"{name}@{commit}"
    return agreement.replace(features=agreement.features.replace(backbone=name))


def _trained_on(agreement: Agreement, folder: RunFolder, origin: Origin) -> Iterator[str | None]:
    """The key of the features of each site that has trained, or None where release 0.1 did not store it."""
    for site in (member.name for member in agreement.clients if member.on_aimnet):
        if site in origin.sites:
            yield origin.sites[site].backbone
        for checkpoint, piece in ((site, "features"), ("pooled", f"features/{site}")):
            with suppress(FedaimError):  # resuming mends a damaged checkpoint, or says so
                if values := saved_values(folder.checkpoint(checkpoint)):
                    yield values.get(piece, {}).get("backbone")
