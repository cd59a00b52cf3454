"""The one list of what a federation shares: each part, who trains it, who receives it and what it can reveal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from fedaim.settings.catalog import OwnPart
from fedaim.settings.schema import MIN_HIDDEN, SUMMED_GRADIENTS, Agreement

T = TypeVar("T")
CONCEPT_MAP = "concept_map."


@dataclass(frozen=True)
class Part:
    name: str
    group: str  # the server keeps and averages weights by group; a group's parts have the same trainers
    prefixes: tuple[str, ...]  # of its tensors' names; where several fit, the longest counts
    trainers: frozenset[str]  # the sites that send updates of it
    receivers: frozenset[str]  # those, and any that use it without training it
    reveals: str
    starts_at_site: bool = False  # the server cannot build it, so a site sends its untrained weights
    algorithm: str = ""  # its name in `fedaim.algorithms`; if none is given, that of the agreement
    is_masked: bool = False  # the server sees only its sum over sites


class Parts:
    def __init__(self, agreement: Agreement, others: Iterable[Part] = (), with_lone: bool = False) -> None:
        """The last two describe what an earlier release sent, for its audit."""
        self._home: list[Part] = []
        every = (*_aimnet_parts(agreement), *others, *_own_parts(agreement))
        self._all = [
            replace(
                part,
                algorithm=part.algorithm or agreement.strategy.algorithm,
                is_masked=agreement.masks_a_sum_of(len(part.trainers))
                and (part.algorithm == SUMMED_GRADIENTS or not agreement.strategy.needs_each_update),
            )
            for part in every
        ]
        if len(agreement.clients) > 1 and not with_lone:
            self._home = [part for part in self._all if len(part.receivers) == 1]  # no one else would use them

    def __iter__(self) -> Iterator[Part]:
        return (part for part in self._all if part not in self._home)

    def of(self, site: str, tensor: str) -> Part | None:
        """The part that a tensor of this site's model belongs to. None: it stays at home."""
        fits = [
            (len(prefix), place)
            for place, part in enumerate(self._all)
            for prefix in part.prefixes
            if site in part.receivers and tensor.startswith(prefix)
        ]
        part = self._all[max(fits)[1]] if fits else None
        return None if part in self._home else part

    def received_by(self, site: str, tensors: Mapping[str, T]) -> dict[str, T]:
        return {name: tensor for name, tensor in tensors.items() if self.of(site, name)}

    def trained_by(self, site: str, tensors: Mapping[str, T]) -> dict[str, T]:
        return {name: t for name, t in tensors.items() if (part := self.of(site, name)) and site in part.trainers}

    def started_by(self, site: str, tensors: Mapping[str, T]) -> dict[str, T]:
        return {name: t for name, t in tensors.items() if (part := self.of(site, name)) and part.starts_at_site}

    def sent_by(self, site: str, masked: bool) -> list[Part]:
        return [part for part in self if site in part.trainers and part.is_masked == masked]

    def in_group(self, group: str) -> Part | None:
        """One of its parts. They have the same trainers, and travel alike."""
        return next((part for part in self if part.group == group), None)


def masking_of(agreement: Agreement) -> str:
    """Says which parts the server sees only as a sum, and why it sees the others."""
    masked, bare = (
        ", ".join(dict.fromkeys(part.name for part in Parts(agreement) if part.is_masked == kind))
        for kind in (True, False)
    )
    reason = f"fewer than {MIN_HIDDEN} sites train it"
    if agreement.privacy.secure_aggregation is False:
        reason = "privacy.secure_aggregation is off"
    elif not agreement.strategy.can_be_masked:
        reason = "a robust strategy or a lower precision cannot be masked"
    elif agreement.strategy.needs_each_update:
        reason = f"the strategy {agreement.strategy.name} may need more than the sites' mean"
    said = [f"Masked, so that the server sees only a sum over {MIN_HIDDEN} or more sites: {masked}."] * bool(masked)
    said += [f"Not masked, as {reason}: {bare}. The server sees each site's own update."] * bool(bare)
    return " ".join(said) or "No weights are shared."


def _aimnet_parts(agreement: Agreement) -> Iterator[Part]:
    if agreement.model.concept_map and (all_sites := frozenset(m.name for m in agreement.clients if m.on_aimnet)):
        reveals = (
            "How often the site's texts use each word of the public list, what its images look like on average, and "
            "which listed words go with which images. A reader who holds an image could test whether it was trained "
            "on, and read its listed words. No other word has any effect on it."
        )
        yield Part("concept map", "concepts", (CONCEPT_MAP,), all_sites, all_sites, reveals, algorithm=SUMMED_GRADIENTS)
    members = [member for member in agreement.clients if agreement.averages_stages(member)]
    if everyone := frozenset(member.name for member in members):
        reveals = (
            "What the site's images look like to the backbone and which listed concepts its texts use. "
            "A determined reader could test whether a known image was trained on."
        )
        yield Part("aimNet", "all", ("aimnet.", "detector."), everyone, everyone, reveals)
    for task in dict.fromkeys(member.task for member in members if agreement.model.mapping):
        team = frozenset(member.name for member in members if member.task == task)
        reveals = "The same as aimNet, as it bears on the site's task."
        yield Part("mapping", task, ("aimnet.mapping.",), team, team, reveals)


def _own_parts(agreement: Agreement) -> Iterator[Part]:
    teams: dict[tuple[str, OwnPart], set[str]] = defaultdict(set)
    for member in agreement.clients:
        for own in agreement.own_parts_of(member):
            teams[own.group_for(member.task, member.decoder), own].add(member.name)
    for (group, own), team in teams.items():
        yield Part(own.name, group, (own.prefix,), frozenset(team), frozenset(team), own.reveals, starts_at_site=True)
