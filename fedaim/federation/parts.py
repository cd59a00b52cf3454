"""The one list of what a federation shares: each part, who trains it, who receives it and what it can reveal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from fedaim.models.catalog import OwnPart
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement

T = TypeVar("T")


@dataclass(frozen=True)
class Part:
    name: str
    group: str  # the server keeps and averages weights by group; a group's parts have the same trainers
    prefixes: tuple[str, ...]  # of its tensors' names; where several fit, the longest counts
    trainers: frozenset[str]  # the sites that send updates of it
    receivers: frozenset[str]  # those, and any that use it without training it
    reveals: str
    starts_at_site: bool = False  # the server cannot build it, so a site sends its untrained weights


class Parts:
    def __init__(self, agreement: Agreement) -> None:
        self._home: list[Part] = []
        self._all = [*_aimnet_parts(agreement), *_own_parts(agreement.clients)]
        if len(agreement.clients) > 1 and not agreement.privacy.send_lone_parts:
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

    def trainers_of(self, group: str) -> frozenset[str]:
        return next((part.trainers for part in self if part.group == group), frozenset())


def _aimnet_parts(agreement: Agreement) -> Iterator[Part]:
    model, members = agreement.model, [member for member in agreement.clients if member.on_aimnet]
    everyone = frozenset(member.name for member in members)
    if everyone:
        reveals = (
            "What the site's images look like to the backbone and which listed concepts its texts use. "
            "A determined reader could test whether a known image was trained on."
        )
        yield Part("aimNet", "all", ("aimnet.", "detector."), everyone, everyone, reveals)
    for task in dict.fromkeys(member.task for member in members):
        team = frozenset(member.name for member in members if member.task == task)
        if model.mapping:
            reveals = "The same as aimNet, as it bears on the site's task."
            yield Part("mapping", task, ("aimnet.mapping.",), team, team, reveals)
        if model.adapter:
            reveals = "Which words of the public concept list the site's texts use, and roughly how much."
            yield Part("concept adapter", task, ("adapter.",), team, team, reveals)
        # Captions teach the predictor. Sites of other tasks use it, and send nothing back for it.
        is_used = not all(member.entry.is_pretrained for member in members)
        if model.predictor and model.uses_concepts and task == "captioning" and is_used:
            reveals = "Which listed concepts occur together in the site's captions, and for what kinds of image."
            yield Part("concept predictor", task, ("predictor.",), team, everyone, reveals)


def _own_parts(members: Iterable[Member]) -> Iterator[Part]:
    teams: dict[tuple[str, OwnPart], set[str]] = defaultdict(set)
    for member in members:
        for own in member.own_parts:
            group = f"{member.task}-{member.decoder}" + ("" if own.name == "decoder" else f"-{own.name}")
            teams[group, own].add(member.name)
    for (group, own), team in teams.items():
        yield Part(own.name, group, (own.prefix,), frozenset(team), frozenset(team), own.reveals, starts_at_site=True)
