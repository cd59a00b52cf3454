"""Finds a site's held-out images that the weights have learnt from, by their files or through their groups."""

from collections.abc import Collection, Mapping

from fedaim.data.samples import Dataset
from fedaim.federation.overlap import Overlap
from fedaim.settings.base import SPLITS


def leak_warnings(
    site: str,
    dataset: Dataset,
    groups: Mapping[str, Collection[str]],
    ever: Mapping[str, set[str]],
    earlier: Mapping[str, set[str]],
) -> list[str]:
    """`ever` has the digests that each site has trained on, and `earlier` those of them from before this run."""
    learnt = set().union(*ever.values())
    relatives = {digest for files in groups.values() if not learnt.isdisjoint(files) for digest in files}
    found = []
    for split in SPLITS[1:]:
        # A record of release 0.2 knows a list of files by the digest of the whole.
        held = {dataset.digests[i]: {dataset.digests[i], *dataset.contents(i)} for i in dataset.images(split)}
        for trainer, trained in ever.items():
            count = sum(not trained.isdisjoint(files) for files in held.values())
            before = sum(not earlier.get(trainer, set()).isdisjoint(files) for files in held.values())
            if before:
                found.append(
                    f"{before:,} of {site}'s {len(held):,} {split} images were among {trainer}'s training images in an "
                    f"earlier run. Its {split} scores may be too high."
                )
            if count > before:
                found.append(str(Overlap(trainer, site, split, count, len(held))))
        if count := sum(not relatives.isdisjoint(files) and learnt.isdisjoint(files) for files in held.values()):
            found.append(
                f"{count:,} of {site}'s {len(held):,} {split} images belong to a patient, or other group, that has "
                f"been trained on. Its {split} scores may be too high."
            )
    return found
