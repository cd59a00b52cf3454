"""A masked round: the server learns each group's mean and no single update.

Secure aggregation sums one vector of the same length from every site. Each group of weights has a slot in it; a site
puts its update, times its share, in the slots of its groups and zeros elsewhere.
"""

from collections.abc import Mapping

import numpy as np

from fedaim.federation.parts import Parts
from fedaim.server.aggregation import Gathered, shares
from fedaim.server.link import Link, Request
from fedaim.server.outcome import Outcome, RoundFailed
from fedaim.server.state import ServerState
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import Arrays


def secure_mean(
    link: Link,
    agreement: Agreement,
    parts: Parts,
    state: ServerState,
    requests: Mapping[str, Request],
    others: int,
    quorum: int,
) -> Outcome:
    """Of the masked parts. So many `others` have none, and count towards the round's `quorum`."""
    members = [member for member in agreement.clients if member.name in requests]
    slots, size, fewest = {}, 0, dict[str, int]()
    portions: dict[str, dict[str, float]] = {}  # by group and site
    for group, weights in state.weights.items():
        if not ((part := parts.in_group(group)) and part.is_masked):
            continue
        team = [member for member in members if member.name in part.trainers]
        team_shares = shares(team, state.images, agreement.strategy.weighting)
        if agreement.privacy.epsilon:  # plain sums, or the sites' shares of the noise would not add up
            team_shares = [1.0] * len(team)
        fewest[group] = agreement.fewest_in_a_sum(len(part.trainers))
        portions[group] = {member.name: share for member, share in zip(team, team_shares, strict=True)}
        for name, array in weights.items():
            slots[group, name], size = size, size + array.size
    _check_hidden(portions, fewest, set(requests))
    for site, request in requests.items():
        own = sorted((name, group) for group, name in slots if site in portions[group])
        request.config.update(
            size=size,
            slots=[slots[group, name] for name, group in own],
            shares=[portions[group][site] for _, group in own],
        )

    def check_before_unmasking(sites: set[str]) -> None:
        if len(sites) + others < quorum:
            raise RoundFailed(f"it needs {quorum} sites and has {len(sites) + others}")
        _check_hidden(portions, fewest, sites)

    total, numbers = link.masked_sum(requests, check_before_unmasking)
    means: dict[str, Arrays] = {}
    for (group, name), start in slots.items():
        if present := sum(portion for site, portion in portions[group].items() if site in numbers):
            like = state.weights[group][name]
            mean = total[start : start + like.size].reshape(like.shape) / present
            means.setdefault(group, {})[name] = mean.astype(np.float32)
    images = {group: sum(state.images[site] for site in portions[group] if site in numbers) for group in means}
    return Outcome({group: Gathered([mean], [1.0], images[group]) for group, mean in means.items()}, numbers)


def _check_hidden(portions: Mapping[str, Mapping[str, float]], fewest: Mapping[str, int], sites: set[str]) -> None:
    for group, team in portions.items():
        if 0 < len(inside := sorted(sites & team.keys())) < fewest[group]:
            raise RoundFailed(
                f"secure aggregation needs {fewest[group]} sites in each sum, and the sum '{group}' "
                f"has only {', '.join(inside)}"
            )
