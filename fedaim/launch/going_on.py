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

from fedaim.clients.privacy import noise_of
from fedaim.clients.record import closed_record
from fedaim.data.history import History
from fedaim.errors import FedaimError, suggest
from fedaim.eval.pages import counted
from fedaim.federation.parts import Parts
from fedaim.federation.protocol import terms
from fedaim.launch.resuming import agreement_of, histories_in
from fedaim.machine.terminal import log
from fedaim.models.folder import DESCRIPTION
from fedaim.server.state import ORIGIN, ServerState
from fedaim.settings.retired import take_retired
from fedaim.settings.schema import Agreement
from fedaim.settings.stored import flattened
from fedaim.storage.checkpoints import Checkpoint, State
from fedaim.storage.formats import MODEL, Stored
from fedaim.storage.lineage import FROM_FILE, EarlierRun, Lineage, Noise
from fedaim.storage.origin import SharedOrigin, SiteOrigin
from fedaim.storage.run_folder import RunFolder
from fedaim.storage.site_record import SiteRecord, carried_sites, earlier_record

_FREE_TO_CHANGE = ("model.dropout", "model.preset", "model.concept_map", "model.average_stages")


@dataclass
class Origin:
    """Empty for a run that starts from nothing."""

    summary: Stored | None = None  # for run.json
    shared: SharedOrigin | None = None
    sites: dict[str, SiteOrigin] = field(default_factory=dict)
    records: dict[str, SiteRecord] = field(default_factory=dict)  # also of the sites that sit this run out
    lineage: Lineage | None = None  # to be stored; a site's own folder has none

    def histories(self, folder: RunFolder) -> dict[str, History]:
        """So that files and groups keep the splits that they had."""
        begun, found = histories_in(folder), {}
        for name, record in self.records.items():
            earlier = self.sites[name].data if name in self.sites else record.unrecorded
            content_id = begun[name].content_id if name in begun else earlier
            known = record.files, record.groups, record.names, record.withdrawn
            found[name] = History(content_id, *known, samples=folder.samples(name))
        return begun | found

    @contextmanager
    def claim(self, folder: RunFolder, identity: Mapping[str, Any], defaults: Sequence[str] = ()) -> Iterator[None]:
        """Hold the folder, with a copy of this in it."""
        with folder.claim(identity, defaults, self.summary):
            if self.lineage:
                self.lineage.save_once(folder)
            for name in carried_sites(folder):
                if not earlier_record(folder, name).exists():
                    self.records[name].save(earlier_record(folder, name))
            if self.shared and not (folder.server / ORIGIN).exists():
                self.shared.save(folder.server / ORIGIN)
            for name, site in self.sites.items():
                if not folder.origin(name).exists():
                    site.save(folder.origin(name))
            yield


def find_origin(
    folder: RunFolder,
    old: Path | None,
    kind: str,
    agreement: Agreement,
    sites: Collection[str],
    forget: Collection[str] = (),
) -> Origin:
    """For a run of `kind` that holds `sites`. One that has begun has its own copy, with `--from` or without."""
    if (begun := folder.description()) is None:
        if forget and not old:
            raise FedaimError(
                "--forget: needs --from, as a run without it has nothing to forget. Give both, or neither."
            )
        return _read(old, folder, kind, agreement, sites, forget) if old else Origin()
    summary = begun.get("origin")
    forgotten = (summary or {}).get("forget", ())
    if lacking := sorted(set(forget).difference(forgotten)):
        raise FedaimError(
            f"{folder.root}: holds a run that did not begin with --forget {lacking[0]}. Choose another --out."
        )
    if old and (summary is None or (old.exists() and summary["id"] != _id_of(old))):
        raise FedaimError(f"{folder.root}: holds a run that did not start from {old}. Choose another --out.")
    if summary is None:
        return Origin()
    own = {name: site for name in summary["sites"] if (site := SiteOrigin.load(folder.origin(name)))}
    shared = SharedOrigin.load(folder.server / ORIGIN)
    has_records = all(earlier_record(folder, name).exists() for name in carried_sites(folder))
    if len(own) == len(summary["sites"]) and bool(shared) == summary["has_shared"] and has_records:
        records = {name: SiteRecord.before(folder, name) for name in [*own, *carried_sites(folder)]}
        return Origin(summary, shared, own, records)
    if old is None:
        raise FedaimError(f"{folder.root}: lacks what it took from {summary['ancestors'][-1]}. Give --from again.")
    origin = _read(old, folder, kind, agreement, sites, forgotten)
    if "records" not in summary:  # release 0.2 began it, and its records are looked for where it kept them
        for name, site in origin.sites.items():
            record = origin.records[name]
            site.splits, site.spending = record.files, [[run.noise or 0, run.updates] for run in record.runs]
    return origin


def _id_of(old: Path) -> str:
    content = old.read_bytes() if old.is_file() else json.dumps(RunFolder(old).description()).encode()
    return hashlib.sha256(content).hexdigest()


def _read(
    old: Path, new: RunFolder, kind: str, agreement: Agreement, sites: Collection[str], forget: Collection[str]
) -> Origin:
    if new.root.resolve().is_relative_to(old.resolve()):
        raise FedaimError(f"--out {new.root}: is inside {old}, which must stay as it is. Choose another --out.")
    if old.is_file() and kind != "site":
        origin, ancestors = _from_weights(old), [FROM_FILE + old.name]
    else:
        origin, ancestors = _from_folder(RunFolder(old), kind, agreement, sites)
    origin.summary = {
        "id": _id_of(old),
        "ancestors": ancestors,
        "sites": list(origin.sites),
        "has_shared": origin.shared is not None,
        "records": list(origin.records),
    }
    if forget:
        origin.summary["forget"] = sorted(set(forget))
        _forget(origin, origin.summary["forget"], old)
    log.info("Going on from %s.", ancestors[-1])
    if new_sites := [name for name in sites if name not in origin.sites]:
        log.info("No earlier model of their own: %s.", ", ".join(new_sites))
    return origin


def _forget(origin: Origin, names: list[str], old: Path) -> None:
    known = [*(origin.shared.sites if origin.shared else ()), *origin.records]
    if unknown := [name for name in names if name not in known]:
        raise FedaimError(f"--forget: {old} has learnt from no site named '{unknown[0]}'. {suggest(unknown[0], known)}")
    assert origin.lineage is not None
    origin.lineage.start_afresh(names)
    if origin.shared:
        origin.shared.weights = {}
    for site in origin.sites.values():
        site.forget()


def _from_weights(path: Path) -> Origin:
    try:
        weights = load_file(path)
    except (SafetensorError, OSError, TypeError):
        weights = {}
    if not weights or not all(name.count("/") == 1 for name in weights):
        raise FedaimError(f"--from {path}: is not a run's server/aimnet.safetensors. Name that, or a run's folder.")
    log.warning("%s does not say which backbone and concept words it was trained with. Use the same.", path)
    return Origin(shared=SharedOrigin(weights), lineage=Lineage(runs=[EarlierRun(name=FROM_FILE + path.name)]))


def _from_folder(old: RunFolder, kind: str, agreement: Agreement, sites: Collection[str]) -> tuple[Origin, list[str]]:
    if not old.root.is_dir() or (run := old.description()) is None:
        raise FedaimError(f"--from {old.root}: holds no run.json. Name the --out of an earlier run.")
    if run["kind"] in ("comparison", "pooled"):
        raise FedaimError(f"--from {old.root}: holds a comparison. Name one of its runs/seed-N/federated folders.")
    if {kind, run["kind"]} == {"server", "site"}:
        raise FedaimError(f"--from {old.root}: is a {run['kind']}'s folder. Name this {kind}'s own earlier --out.")
    _check_same_model(old, run["settings"], terms(agreement))
    before, origin, server = agreement_of(old), Origin(), ServerState()
    if "site" not in (kind, run["kind"]):
        if not (server := ServerState.load(old.server)).round:
            raise FedaimError(f"--from {old.root}: its server has no finished round to go on from.")
        trainers = list(dict.fromkeys([*(server.earlier_sites or ()), *server.rounds]))
        origin.shared = SharedOrigin(server.flat_weights(), server.extractor, trainers)
    rounds = server.round
    for name in (name for name in sites if name in run.get("data", {})):
        # With no server's folder, a run on one machine has only this site's copy of the shared weights.
        parts = [p.name for p in Parts(before) if name in p.receivers] if origin.shared or kind == "site" else []
        origin.sites[name], trained = _from_site(old, run, before, name, parts)
        rounds = max(rounds, trained)
    this = f"{old.root.resolve().name} ({counted(rounds, 'round')}, {counted(len(before.clients), 'site')})"
    # A run on one machine keeps every record, so that a site can come back.
    for name in dict.fromkeys([*run.get("data", {}), *carried_sites(old)]):
        if kind == "run" or name in sites:
            origin.records[name] = _record_after(old, run, name, this, noise_of(before))
    if not origin.shared and not origin.records.keys() & set(sites):
        raise FedaimError(f"--from {old.root}: holds {', '.join(run['data'])}, and not {', '.join(sites)}.")
    if kind != "site":
        used = {member.name: len(server.rounds.get(member.name, ())) for member in before.clients}
        most = min(before.rounds, rounds + 1)  # a round that did not finish may have been sent
        last = EarlierRun(name=this, updates=used, rounds=most, **dict(noise_of(before)))
        origin.lineage = Lineage.before(old)
        origin.lineage.runs.append(last if origin.shared else EarlierRun(name=this))
    return origin, [*old.ancestors, this]


def _record_after(old: RunFolder, run: Stored, name: str, title: str, noise: Noise) -> SiteRecord:
    if name not in run["data"]:
        return SiteRecord.before(old, name)
    record = closed_record(old, name, title, noise)
    if not old.record(name).exists():
        if "origin" in run:  # every release since 0.1 writes both
            raise FedaimError(f"{old.record(name)}: is missing, and with it {name}'s splits. Restore it.")
        record.unrecorded = run["data"][name]
    record.model = None
    return record


def _check_same_model(old: RunFolder, before: Stored, now: Stored) -> None:
    take_retired(before)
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
    finished = old.model(name) / DESCRIPTION
    description = SiteRecord.of(old, name).model or (MODEL.read(finished) if finished.exists() else None)
    member = next(member for member in before.clients if member.name == name)
    origin = SiteOrigin(
        model.arrays,
        decoder=run.get("decoder", member.decoder),
        description=description,
        data=run["data"][name],
        backbone=features.values.get("backbone") or (description or {}).get("backbone_key"),
        shared_parts=parts,
    )
    return origin, max((one["round"] for one in curve.values["rounds"]), default=0)
