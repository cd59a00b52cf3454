"""`--from`: reads an earlier run, which is never written to, and hands what it learnt to a new one."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file

from fedaim.clients.audit import AuditLog
from fedaim.data.dataset import History
from fedaim.errors import FedaimError
from fedaim.federation.parts import Parts
from fedaim.federation.protocol import terms
from fedaim.launch.resuming import agreement_of, histories_in
from fedaim.machine.terminal import log
from fedaim.models.folder import DESCRIPTION
from fedaim.server.state import ORIGIN, ServerState
from fedaim.settings.schema import Agreement
from fedaim.settings.stored import flattened
from fedaim.storage.checkpoints import Checkpoint, State
from fedaim.storage.formats import MODEL, SITE_RECORD, Stored
from fedaim.storage.origin import SharedOrigin, SiteOrigin
from fedaim.storage.run_folder import RunFolder

_FREE_TO_CHANGE = ("model.dropout", "model.preset")


@dataclass
class Origin:
    """Empty for a run that starts from nothing."""

    summary: Stored | None = None  # for run.json
    shared: SharedOrigin | None = None
    sites: dict[str, SiteOrigin] = field(default_factory=dict)

    def histories(self, folder: RunFolder) -> dict[str, History]:
        """So that images keep the splits that they had."""
        begun = histories_in(folder)
        return begun | {
            name: History(begun[name].content_id if name in begun else site.data, site.splits or {})
            for name, site in self.sites.items()
        }

    @contextmanager
    def claim(self, folder: RunFolder, identity: Mapping[str, Any], defaults: Sequence[str] = ()) -> Iterator[None]:
        """Hold the folder, with a copy of this in it."""
        with folder.claim(identity, defaults, self.summary):
            if self.shared and not (folder.server / ORIGIN).exists():
                self.shared.save(folder.server / ORIGIN)
            for name, site in self.sites.items():
                if not folder.origin(name).exists():
                    site.save(folder.origin(name))
            yield


def find_origin(folder: RunFolder, old: Path | None, kind: str, agreement: Agreement, sites: Collection[str]) -> Origin:
    """For a run of `kind` that holds `sites`. One that has begun has its own copy, with `--from` or without."""
    if (begun := folder.description()) is None:
        return _read(old, folder, kind, agreement, sites) if old else Origin()
    summary = begun.get("origin")
    if old and (summary is None or (old.exists() and summary["id"] != _id_of(old))):
        raise FedaimError(f"{folder.root}: holds a run that did not start from {old}. Choose another --out.")
    if summary is None:
        return Origin()
    own = {name: site for name in summary["sites"] if (site := SiteOrigin.load(folder.origin(name)))}
    shared = SharedOrigin.load(folder.server / ORIGIN)
    if len(own) == len(summary["sites"]) and bool(shared) == summary["has_shared"]:
        return Origin(summary, shared, own)
    if old is None:
        raise FedaimError(f"{folder.root}: lacks what it took from {summary['ancestors'][-1]}. Give --from again.")
    return _read(old, folder, kind, agreement, sites)


def _id_of(old: Path) -> str:
    content = old.read_bytes() if old.is_file() else json.dumps(RunFolder(old).description()).encode()
    return hashlib.sha256(content).hexdigest()


def _read(old: Path, new: RunFolder, kind: str, agreement: Agreement, sites: Collection[str]) -> Origin:
    if new.root.resolve().is_relative_to(old.resolve()):
        raise FedaimError(f"--out {new.root}: is inside {old}, which must stay as it is. Choose another --out.")
    if old.is_file() and kind != "site":
        origin, ancestors = _from_weights(old), [f"the shared weights in {old.name}"]
    else:
        origin, ancestors = _from_folder(RunFolder(old), kind, agreement, sites)
    origin.summary = {
        "id": _id_of(old),
        "ancestors": ancestors,
        "sites": list(origin.sites),
        "has_shared": origin.shared is not None,
    }
    log.info("Going on from %s.", ancestors[-1])
    if new_sites := [name for name in sites if name not in origin.sites]:
        log.info("No earlier model of their own: %s.", ", ".join(new_sites))
    return origin


def _from_weights(path: Path) -> Origin:
    try:
        weights = load_file(path)
    except (SafetensorError, OSError, TypeError):
        weights = {}
    if not weights or not all(name.count("/") == 1 for name in weights):
        raise FedaimError(f"--from {path}: is not a run's server/aimnet.safetensors. Name that, or a run's folder.")
    log.warning("%s does not say which backbone and concept words it was trained with. Use the same.", path)
    return Origin(shared=SharedOrigin(weights))


def _from_folder(old: RunFolder, kind: str, agreement: Agreement, sites: Collection[str]) -> tuple[Origin, list[str]]:
    if not old.root.is_dir() or (run := old.description()) is None:
        raise FedaimError(f"--from {old.root}: holds no run.json. Name the --out of an earlier run.")
    if run["kind"] in ("comparison", "pooled"):
        raise FedaimError(f"--from {old.root}: holds a comparison. Name one of its runs/seed-N/federated folders.")
    if {kind, run["kind"]} == {"server", "site"}:
        raise FedaimError(f"--from {old.root}: is a {run['kind']}'s folder. Name this {kind}'s own earlier --out.")
    _check_same_model(old, run["settings"], terms(agreement))
    before, origin, rounds = agreement_of(old), Origin(), 0
    if "site" not in (kind, run["kind"]):
        server = ServerState.load(old.server)
        if not (rounds := server.round):
            raise FedaimError(f"--from {old.root}: its server has no finished round to go on from.")
        origin.shared = SharedOrigin(server.flat_weights(), server.extractor, list(server.rounds))
    for name in (name for name in sites if name in run.get("data", {})):
        # With no server's folder, a run on one machine has only this site's copy of the shared weights.
        parts = [p.name for p in Parts(before) if name in p.receivers] if origin.shared or kind == "site" else []
        origin.sites[name], trained = _from_site(old, run, before, name, parts)
        rounds = max(rounds, trained)
    if not origin.shared and not origin.sites:
        raise FedaimError(f"--from {old.root}: holds {', '.join(run['data'])}, and not {', '.join(sites)}.")
    this = f"{old.root.resolve().name} ({rounds} rounds, {len(before.clients)} sites)"
    return origin, [*old.ancestors, this]


def _check_same_model(old: RunFolder, before: Stored, now: Stored) -> None:
    then, wanted = (flattened({key: side[key] for key in ("features", "model")}) for side in (before, now))
    for key in (key for key in then | wanted if then.get(key) != wanted.get(key) and key not in _FREE_TO_CHANGE):
        raise FedaimError(
            f"--from {old.root}: was trained with another {key}, so its weights would not fit. "
            "Keep [features] and [model] as they were."
        )


def _from_site(old: RunFolder, run: Stored, before: Agreement, name: str, parts: list[str]) -> tuple[SiteOrigin, int]:
    """And its last round."""
    model, curve, features = State(), State(), State()
    if not Checkpoint(old.checkpoint(name), {"model": model, "best": curve, "features": features}).restore():
        raise FedaimError(f"{old.checkpoint(name)}: is missing, so {name} has nothing to go on from. Restore it.")
    if old.record(name).exists():
        record = SITE_RECORD.read(old.record(name))
    else:
        finished = old.model(name) / DESCRIPTION
        record = {"splits": None, "model": MODEL.read(finished) if finished.exists() else None}
    earlier = SiteOrigin.load(old.origin(name))
    if earlier is None and name in (run.get("origin") or {}).get("sites", ()):
        raise FedaimError(f"{old.origin(name)}: is missing, and with it the privacy that {name} had spent. Restore it.")
    trained = [one["round"] for one in curve.values["rounds"]]
    sent = len({*trained, *AuditLog(old.audit_log(name)).read().rounds_sent})
    member = next(member for member in before.clients if member.name == name)
    origin = SiteOrigin(
        model.arrays,
        decoder=run.get("decoder", member.decoder),
        description=record["model"],
        data=run["data"][name],
        backbone=features.values.get("backbone") or (record["model"] or {}).get("backbone_key"),
        splits=record["splits"],
        shared_parts=parts,
        spending=[*(earlier.spending if earlier else ()), [before.privacy.noise, sent]],
    )
    return origin, trained[-1]
