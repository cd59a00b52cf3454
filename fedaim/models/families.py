"""From a client's settings to its family, its features and its untrained model."""

import pkgutil
from collections.abc import Iterable, Sequence

from fedaim.errors import FedaimError
from fedaim.features.backbones import Backbone, open_backbone
from fedaim.features.batches import Batches
from fedaim.features.extraction import FeatureFacts, Features
from fedaim.features.pretrained import Pretrained
from fedaim.models.seam import Family, LocalModel, Schedule
from fedaim.settings.catalog import Decoder
from fedaim.settings.member import Member
from fedaim.settings.model import FeatureSettings
from fedaim.settings.schema import Plan


def family_of(decoder: Decoder) -> Family:
    family: Family = pkgutil.resolve_name(decoder.family)()
    return family


def open_features(plan: Plan, members: Iterable[Member]) -> dict[str, Features]:
    """Each client's extractor, checked against its decoder. Clients that use the same one share it."""
    opened: dict[tuple[FeatureSettings, object], Features] = {}
    found = {}
    for member in members:
        family = family_of(member.entry)
        settings, own = family.extractor(plan, member), family.own_extractor(member)
        if (key := (settings, own and (own.key, own.frames))) not in opened:
            opened[key] = Features(settings, own)
        family.check(member, opened[key])
        found[member.name] = opened[key]
    return found


def check_encoder(plan: Plan, members: Iterable[Member]) -> None:
    """For a new run. One that release 0.1 began may have such an encoder."""
    is_scanned = plan.model.encoder == "mamba-nd" and any(member.on_aimnet for member in members)
    if is_scanned and open_backbone(plan.features).labels is not None:
        raise FedaimError(
            f"model.encoder: Mamba-ND scans the rows and columns of a grid, and {plan.features.backbone} gives "
            "regions in order of confidence. Remove the encoder, or choose a backbone that gives a grid."
        )


def pretrained_models(plan: Plan, members: Sequence[Member]) -> list[Backbone | Pretrained]:
    """All that these clients load from the hub or from a folder, each once. No decoder of a user's is imported."""
    backbones = map(open_backbone, dict.fromkeys(family_of(member.entry).extractor(plan, member) for member in members))
    others = [source for member in members for source in family_of(member.entry).pretrained(plan, member)]
    needed: list[Backbone | Pretrained] = [*(backbone for backbone in backbones if backbone.source), *others]
    return list({model.key: model for model in needed}.values())


def try_loading(plan: Plan, members: Sequence[Member]) -> list[str]:
    """Raise on a decoder or a pretrained model that a run could not load. Returns the pretrained models' keys."""
    open_features(plan, members)
    models = pretrained_models(plan, members)
    for model in models:
        model.try_out()
    return [model.key for model in models]


def forget_questions() -> None:
    """Text encoders remember what they have read, which a server must not do for ever."""
    from fedaim.models.text.encoder import forget_texts

    forget_texts()


def new_model(plan: Plan, member: Member, train: Batches, facts: FeatureFacts) -> LocalModel:
    return family_of(member.entry).build(plan, member, train, facts)


def schedule_of(plan: Plan, member: Member, images: int) -> Schedule:
    return family_of(member.entry).schedule(plan, member, images)
