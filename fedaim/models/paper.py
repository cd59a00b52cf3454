"""The family of the aimNet paper's decoders, and of a user's own class in their place."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from fedaim.aimnet.shared import SharedEncoder, initial_encoder
from fedaim.data.samples import Sample
from fedaim.errors import FedaimError
from fedaim.features.batches import Batches
from fedaim.features.extraction import FeatureFacts, Features
from fedaim.features.pretrained import Pretrained
from fedaim.machine.terminal import log
from fedaim.models.building import bare_spec, paper_spec, start_from_site
from fedaim.models.captioning.captioner import Captioner
from fedaim.models.captioning.language_model import size_of
from fedaim.models.captioning.self_critical import self_critical_stage
from fedaim.models.common_texts import Cohorts, common_spec
from fedaim.models.coverage_notes import notes_on
from fedaim.models.decoders import decoder_class, model_for
from fedaim.models.families import family_of
from fedaim.models.on_aimnet import AimNetModel
from fedaim.models.seam import Arm, Family, LocalModel, Stage
from fedaim.models.spec import ModelSpec
from fedaim.models.two_tasks import TwoTasks
from fedaim.settings.base import OTHER_TASK, Task
from fedaim.settings.catalog import DECODERS
from fedaim.settings.member import Member
from fedaim.settings.model import ModelSettings
from fedaim.settings.schema import Plan
from fedaim.settings.stored import with_earlier_values


class PaperFamily(Family):
    arms: ClassVar[Mapping[str, Arm]] = {
        "baseline": Arm({"aligning": False, "integrating": False, "encoder": "none", "concept_map": False}),
        "aligning": Arm({"aligning": True, "integrating": False}, is_ablation=True),
        "integrating": Arm({"aligning": False, "integrating": True}, is_ablation=True),
    }

    partners: ClassVar[Mapping[Task, str]] = {"captioning": "spatial", "vqa": "butd"}  # for a site's other task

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

    def build(self, plan: Plan, member: Member, train: Batches, facts: FeatureFacts) -> LocalModel:
        task = OTHER_TASK[member.task]
        if not (others := train.of_task(task)):
            return self.build_one(plan, member, train, facts)
        partner = Member(name=member.name, task=task, decoder=self.partners[task])
        first = self.build_one(plan, member, train.of_task(member.task), facts)
        return TwoTasks(first, _family(partner.decoder).build_one(plan, partner, others, facts))

    def build_one(self, plan: Plan, member: Member, train: Batches, facts: FeatureFacts) -> AimNetModel:
        samples = train.samples
        spec = self.describe(plan, member, samples, bare_spec(plan, member, train, facts))
        shared = initial_encoder(plan.model, spec.shape, plan.seed)
        # Decoders that start alike ask alike things of the shared encoder.
        torch.manual_seed(plan.seed + 1)
        model = self.assemble(spec, shared)
        self.start(model, plan, member, train, facts)
        model.notes = tuple(notes_on(model, member, samples))
        return model

    def describe(self, plan: Plan, member: Member, samples: Sequence[Sample], spec: ModelSpec) -> ModelSpec:
        """`spec`, with the words, answers and whatever else this family's model needs."""
        return paper_spec(member, samples, spec)

    def assemble(self, spec: ModelSpec, shared: SharedEncoder) -> AimNetModel:
        return model_for(spec, shared)

    def start(self, model: AimNetModel, plan: Plan, member: Member, train: Batches, facts: FeatureFacts) -> None:
        start_from_site(model, member, train, facts)

    def rebuild(self, description: Mapping[str, Any], source: str) -> LocalModel:
        model = self.rebuild_one(description, source)
        if not (also := description.get("also")):
            return model
        decoder = self.partners[also["task"]]  # not the file's, which could name code to import
        return TwoTasks(model, _family(decoder).rebuild_one({**also, "decoder": decoder}, source))

    def rebuild_one(self, description: Mapping[str, Any], source: str) -> AimNetModel:
        settings = with_earlier_values(ModelSettings, description["settings"], source)
        spec = ModelSpec.model_validate({**description, "settings": settings})
        return self.assemble(spec, SharedEncoder(spec.settings, spec.shape))

    def common_description(self, description: Mapping[str, Any], cohorts: Cohorts) -> dict[str, Any] | None:
        spec, also = common_spec(ModelSpec.model_validate(description), cohorts), description.get("also")
        if spec is None or (also and not (also := self.common_description(also, cohorts))):
            return None
        return spec.model_dump(mode="json") | ({"also": also} if also else {})

    def last_stage(self, plan: Plan, model: LocalModel, train: Batches) -> Stage | None:
        rounds = plan.training.self_critical_rounds
        if rounds and isinstance(model, TwoTasks):
            log.warning(
                "training.self_critical_rounds is left out for a site with two tasks: it would spoil the other."
            )
        return self_critical_stage(model, train, rounds) if rounds and isinstance(model, Captioner) else None


def _family(decoder: str) -> PaperFamily:
    family = family_of(DECODERS[decoder])
    assert isinstance(family, PaperFamily)
    return family
