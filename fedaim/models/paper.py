"""The family of the aimNet paper's decoders, and of a user's own class in their place."""

from collections.abc import Mapping
from typing import Any, ClassVar

from fedaim.aimnet.shared import SharedEncoder
from fedaim.errors import FedaimError
from fedaim.features.batches import Batches
from fedaim.features.extraction import FeatureFacts, Features
from fedaim.features.pretrained import Pretrained
from fedaim.models.building import untrained_model
from fedaim.models.captioning.captioner import Captioner
from fedaim.models.captioning.language_model import size_of
from fedaim.models.captioning.self_critical import self_critical_stage
from fedaim.models.decoders import decoder_class, model_for
from fedaim.models.on_aimnet import AimNetModel
from fedaim.models.seam import Arm, Family, LocalModel, Stage
from fedaim.models.spec import ModelSpec
from fedaim.settings.member import Member
from fedaim.settings.model import ModelSettings
from fedaim.settings.schema import Plan
from fedaim.settings.stored import with_earlier_values


class PaperFamily(Family):
    arms: ClassVar[Mapping[str, Arm]] = {
        "baseline": Arm({"aligning": False, "integrating": False, "encoder": "none"}),
        "aligning": Arm({"aligning": True, "integrating": False}, is_ablation=True),
        "integrating": Arm({"aligning": False, "integrating": True}, is_ablation=True),
    }

    def pretrained(self, plan: Plan, member: Member) -> list[Pretrained]:
        return [Pretrained(member.language_model, "language_model")] if member.language_model else []

    def check(self, member: Member, features: Features) -> None:
        decoder_class(member.decoder, member.task)
        if member.language_model:
            size_of(Pretrained(member.language_model, "language_model"))
        if member.decoder == "nbt" and features.backbone.labels is None:
            raise FedaimError(
                f"{member.name}: nbt points at detected objects, and features.backbone gives a grid. "
                'Set it to a detector, such as "facebook/detr-resnet-50", or choose another decoder.'
            )

    def build(self, plan: Plan, member: Member, train: Batches, facts: FeatureFacts) -> AimNetModel:
        return untrained_model(plan, member, train, facts)

    def rebuild(self, description: Mapping[str, Any], source: str) -> AimNetModel:
        settings = with_earlier_values(ModelSettings, description["settings"], source)
        spec = ModelSpec.model_validate({**description, "settings": settings})
        return model_for(spec, SharedEncoder(spec.settings, spec.shape))

    def last_stage(self, plan: Plan, model: LocalModel, train: Batches) -> Stage | None:
        rounds = plan.training.self_critical_rounds
        return self_critical_stage(model, train, rounds) if rounds and isinstance(model, Captioner) else None
