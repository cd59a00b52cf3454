"""Takes what has been withdrawn out of the feature cache, before a run fills it."""

from collections.abc import Iterable, Mapping

from fedaim.data.samples import Dataset
from fedaim.eval.pages import counted
from fedaim.features.cache import remove_features
from fedaim.machine.terminal import log
from fedaim.storage.site_record import SiteRecord


def clear_withdrawn(datasets: Mapping[str, Dataset], departed: Iterable[SiteRecord] = ()) -> None:
    """`departed` are the sites to forget. What another of these data sets still uses is kept."""
    gone = {digest for data in datasets.values() for digest in (*data.withdrawn.files, *data.withdrawn.samples)}
    gone.update(*({*record.files, *(digests[0] for digests in record.names.values())} for record in departed))
    if not gone:
        return
    for name, dataset in datasets.items():
        own = {*dataset.digests.values(), *dataset.splits_by_content()}
        for other, theirs in datasets.items():
            if kept := len(own & theirs.withdrawn.files):
                log.warning(
                    "%s still uses %s that %s has withdrawn. See `exclude`.", name, counted(kept, "file"), other
                )
        gone -= own
    if removed := remove_features(gone):
        log.info("Removed %s of withdrawn images' features from the cache.", counted(removed, "file"))
