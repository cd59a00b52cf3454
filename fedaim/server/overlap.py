"""Relays private set intersection between sites. The server sees blinded points, and then counts."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from fedaim.federation.overlap import Overlap, check_topology
from fedaim.federation.protocol import OVERLAP_ANSWER, OVERLAP_ASK, OVERLAP_COUNT, overlap_numbers
from fedaim.machine.terminal import log
from fedaim.server.link import Link, Request
from fedaim.server.replies import Received, read_arrays, read_numbers
from fedaim.settings.base import SPLITS
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import Arrays


def private_overlaps(
    link: Link, agreement: Agreement, present: Sequence[Member], earlier: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Tensors and numbers are named SITE.PART, where SITE is a place in the agreement's list of clients.

    What an `earlier` check found of a site that is away now still stands.
    """
    names = [member.name for member in agreement.clients]

    def read(name: str, message: Received) -> Arrays:
        return read_arrays(message)

    def relay(sent: dict[str, Arrays], parts: Sequence[str], to: str) -> Arrays:
        """What each other site addressed to `to`, under that site's number."""
        return {
            f"{names.index(sender)}.{part}": arrays[key]
            for sender, arrays in sent.items()
            for part in parts
            if sender != to and (key := f"{names.index(to)}.{part}") in arrays
        }

    asked = link.ask(OVERLAP_ASK, {member.name: Request() for member in present}, read)
    answers = link.ask(OVERLAP_ANSWER, {name: Request(relay(asked, SPLITS, name)) for name in asked}, read)
    counts = link.ask(
        OVERLAP_COUNT,
        {name: Request(relay(answers, ("setup", *SPLITS), name)) for name in answers},
        lambda name, message: read_numbers(message, overlap_numbers(len(names))),
    )
    overlaps = [
        Overlap(trainer, holder, split, int(common), max(1, int(numbers.get(split, 1))))
        for holder, numbers in counts.items()
        for i, trainer in enumerate(names)
        for split in SPLITS
        if (common := numbers.get(f"{i}.{split}")) and (split != "train" or i < names.index(holder))
    ]
    for overlap in overlaps:
        (log.warning if overlap.spoils_scores else log.info)("%s", overlap)
    if unchecked := [name for name in names if name not in counts]:
        log.warning("Overlaps with %s were not checked: away, or without openmined-psi.", ", ".join(unchecked))
    else:
        check_topology(agreement, overlaps)
    kept = [found for found in earlier if not (found["trainer"] in counts and found["holder"] in counts)]
    return [*kept, *map(asdict, overlaps)]
