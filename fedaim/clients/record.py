"""Keeps a site's record up to date, and reads from it what its reports must say."""

from dataclasses import asdict

from fedaim.clients.audit import AuditLog
from fedaim.clients.forgetting import enter_withdrawals, training_files
from fedaim.clients.overlap import saved_overlaps
from fedaim.data.history import digests_by_name
from fedaim.data.leaks import leak_warnings
from fedaim.data.samples import Dataset
from fedaim.federation.overlap import Overlap
from fedaim.storage.checkpoints import Checkpoint, State
from fedaim.storage.formats import Stored
from fedaim.storage.lineage import Lineage, Noise
from fedaim.storage.run_folder import RunFolder
from fedaim.storage.site_record import Gap, Sent, SiteRecord, carried_sites

GAPS: dict[Gap, str] = {
    "weights_file": "The training began from a file of weights, which does not say whose data it has learnt from.",
    "missing_run": "It took part in an earlier run whose folder it did not go on from.",
    "unlisted_run": "It may have taken part in an earlier run whose members were not recorded.",
    "splits": "Its data has changed since a run by an earlier release, which did not record all its splits.",
}


def read_record(folder: RunFolder, site: str) -> SiteRecord:
    """Where the server's folder is at hand, with the gaps that it shows."""
    record = SiteRecord.of(folder, site)
    if (folder.description() or {}).get("kind") == "run":
        record.add_gaps(record.gaps_against(Lineage.before(folder).past_of(site)))
    return record


def open_record(folder: RunFolder, site: str, dataset: Dataset, model: Stored) -> SiteRecord:
    """Enters this run's files and groups, before any of them is trained on."""
    record = read_record(folder, site)
    learnt = record.learnt
    if not record.runs:
        learnt |= _take_over_renamed(record, folder, dataset)
    enter_withdrawals(record, dataset, folder, learnt)
    if record.is_coarse or record.unrecorded:
        _refine(record, dataset)
    record.add_files(dataset.splits_by_content())
    record.add_groups(dataset.groups)
    record.names |= digests_by_name(dataset)
    record.forgotten = sorted(set(record.forgotten) - training_files(dataset))
    record.model = record.model or model
    record.save(folder.record(site))
    return record


def _take_over_renamed(record: SiteRecord, folder: RunFolder, dataset: Dataset) -> set[str]:
    """A newcomer with the training files of a site that has gone may be that site, and so owes what it spent.

    Returns the files that the weights have learnt from under the other name.
    """
    files, learnt = {*dataset.splits_by_content(), *dataset.withdrawn.files}, set[str]()
    present = (folder.description() or {}).get("data", {})
    for gone in (SiteRecord.before(folder, name) for name in carried_sites(folder) if name not in present):
        if not gone.trained.isdisjoint(files):
            record.runs += gone.runs
            record.add_gaps(gone.gaps)
            record.add_groups(gone.groups)
            learnt |= gone.learnt
    return learnt


def _refine(record: SiteRecord, dataset: Dataset) -> None:
    """Fills in from today's data what an earlier release left out. What has gone since cannot be filled in."""
    for image, files in dataset.files.items():
        if had := record.files.get(dataset.digests[image]):
            record.add_files(dict.fromkeys(files, had))
    for image in dataset.files:
        record.files.pop(dataset.digests[image], None)
    gone = record.trained.difference(dataset.splits_by_content(), *dataset.groups.values())
    if record.unrecorded not in (None, dataset.content_id()) or (gone and (dataset.files or dataset.groups)):
        record.add_gaps(["splits"])
    record.is_coarse, record.unrecorded = False, None


def closed_record(folder: RunFolder, site: str, run: str, noise: Noise) -> SiteRecord:
    """With all that the site sent in the run in `folder`, for a later run to go on from."""
    record, log = read_record(folder, site), AuditLog(folder.audit_log(site)).read()
    Checkpoint(folder.checkpoint(site), {"best": (curve := State())}).restore()
    updates = len({one["round"] for one in curve.values.get("rounds", ())} | log.rounds_sent)
    record.runs.append(Sent(run=run, **dict(noise), updates=updates, messages=len(log.entries), bytes=log.bytes))
    record.overlaps += [asdict(overlap) for overlap in saved_overlaps(folder) if overlap.spoils_scores]
    return record


def withdrawal_notes(site: str, dataset: Dataset, record: SiteRecord) -> list[str]:
    if not (gone := len(record.learnt.difference(dataset.splits_by_content()))):
        return []
    return [
        f"{site} no longer has {gone:,} images that it once trained on. Deleting images does not make the weights "
        "forget them: for that, name them in `exclude`."
    ]


def score_warnings(folder: RunFolder, site: str, dataset: Dataset, record: SiteRecord) -> list[str]:
    """Why its held-out scores may be too high. They name no file or group."""
    carried = carried_sites(folder)
    names = dict.fromkeys([*(folder.description() or {}).get("data", ()), *carried, site])
    ever = {name: (record if name == site else SiteRecord.of(folder, name)).trained for name in names}
    earlier = {name: SiteRecord.before(folder, name).trained for name in carried}
    return [
        *leak_warnings(site, dataset, record.groups, ever, earlier),
        *(str(overlap) for overlap in saved_overlaps(folder) if overlap.spoils_scores),
        *dict.fromkeys(f"In an earlier run, {Overlap(**overlap)}" for overlap in record.overlaps),
        *(
            f"{site}'s held-out images may have been trained on, and its scores be too high. {GAPS[gap]}"
            for gap in record.gaps
        ),
    ]
