"""From a client's settings to its family, its features and its untrained model."""

import pkgutil
from collections.abc import Iterable

from fedaim.features.batches import Batches
from fedaim.features.extraction import FeatureFacts, Features
from fedaim.models.catalog import Decoder
from fedaim.models.seam import Family, LocalModel
from fedaim.settings.member import Member
from fedaim.settings.model import FeatureSettings
from fedaim.settings.schema import Plan


def family_of(decoder: Decoder) -> Family:
    family: Family = pkgutil.resolve_name(decoder.family)()
    return family


def open_features(plan: Plan, members: Iterable[Member]) -> dict[str, Features]:
    """Each client's extractor, checked against its decoder. Clients that use the same one share it."""
    opened: dict[FeatureSettings, Features] = {}
    found = {}
    for member in members:
        family = family_of(member.entry)
        if (settings := family.extractor(plan, member)) not in opened:
            opened[settings] = Features(settings)
        family.check(member, opened[settings])
        found[member.name] = opened[settings]
    return found


def new_model(plan: Plan, member: Member, train: Batches, facts: FeatureFacts) -> LocalModel:
    return family_of(member.entry).build(plan, member, train, facts)
