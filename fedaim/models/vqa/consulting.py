"""Which answering sites get a second opinion, and the text encoder that it reads with."""

from fedaim.errors import FedaimError
from fedaim.features.backbones import open_backbone
from fedaim.features.pretrained import is_carried
from fedaim.models.text.encoder import TextEncoder, open_text_encoder
from fedaim.settings.member import Member
from fedaim.settings.schema import Plan


def wants_second_opinion(plan: Plan, member: Member) -> bool:
    """A detector that is trained knows its training images too well, and a second opinion would overrate it."""
    is_on = member.task == "vqa" and plan.model.second_opinion and plan.model.uses_concepts
    return is_on and plan.features.detector != "mil" and open_backbone(plan.features).has_text_side


def optional_encoder(plan: Plan) -> TextEncoder | None:
    """The paper's decoders need none, so their sites train without one that they never named and cannot get.

    It is downloaded only where the backbone was: a site that brings its models by hand makes no request.
    """
    name = plan.features.text_encoder_name
    if plan.features.text_encoder:
        return open_text_encoder(name)
    if not (open_backbone(plan.features).source.is_from_hub or is_carried(name)):
        return None
    try:
        return open_text_encoder(name)
    except FedaimError:
        return None
