"""The families whose decoders know words only by public vectors, and so can be shared in any domain."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from fedaim.aimnet.shared import SharedEncoder
from fedaim.data.samples import Sample
from fedaim.data.words import split_words
from fedaim.features.batches import Batches
from fedaim.features.extraction import FeatureFacts, Features
from fedaim.features.pretrained import Pretrained
from fedaim.models.building import LARGE_SITE, spread, texts_of
from fedaim.models.captioning.captioner import SubwordCaptioner
from fedaim.models.captioning.phrasebook import phrases_of
from fedaim.models.captioning.reporter import Reporter, ReporterSpec, reporter_for
from fedaim.models.common_texts import Cohorts
from fedaim.models.on_aimnet import AimNetModel
from fedaim.models.paper import PaperFamily
from fedaim.models.seam import LocalModel
from fedaim.models.spec import MAX_LENGTH, ModelSpec
from fedaim.models.text.encoder import TextEncoder, open_text_encoder
from fedaim.models.text.subwords import SubwordVocabulary, longest_repeat, used_subwords
from fedaim.models.vqa.answerer import MAX_ANSWERS, MatchingAnswerer, frequent_answers
from fedaim.settings.base import Task
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement, Plan

FEWEST_REPEATED = 2  # subwords in a run that any captioner may say again


class _OnTextEncoder(PaperFamily):
    partners: ClassVar[Mapping[Task, str]] = {"captioning": "subword", "vqa": "matching"}

    def pretrained(self, plan: Plan, member: Member) -> list[Pretrained]:
        source = _encoder_of(plan).source
        return [source] if source else []

    def check(self, member: Member, features: Features) -> None:
        open_text_encoder(features.settings.text_encoder_name)


class SubwordFamily(_OnTextEncoder):
    def step_cost(self, member: Member, images: int) -> float:
        return 1.0 if images >= LARGE_SITE else super().step_cost(member, images)

    def build(self, plan: Plan, member: Member, train: Batches, facts: FeatureFacts) -> LocalModel:
        """A site of reports gets a reporter, unless it has agreed to average weights that a reporter lacks."""
        is_averaged = isinstance(plan, Agreement) and (plan.averages_stages(member) or plan.own_parts_of(member))
        reporter = reporter_for(plan, train, facts)
        if reporter and not is_averaged:
            return reporter
        model = super().build(plan, member, train, facts)
        if reporter:
            model.notes += (
                f"{member.name}: its texts are reports, and a decoder whose weights are averaged tends to write the "
                "normal one for everyone. For reports that follow the image, share only the concept map.",
            )
        return model

    def rebuild(self, description: Mapping[str, Any], source: str) -> LocalModel:
        if "findings" in description:
            return Reporter(ReporterSpec.model_validate(description))
        return super().rebuild(description, source)

    def common_description(self, description: Mapping[str, Any], cohorts: Cohorts) -> dict[str, Any] | None:
        return dict(description) if "findings" in description else super().common_description(description, cohorts)

    def describe(self, plan: Plan, member: Member, samples: Sequence[Sample], spec: ModelSpec) -> ModelSpec:
        captions = texts_of(member.task, samples)
        subwords = used_subwords(captions, _encoder_of(plan))
        spelled = list(map(SubwordVocabulary(subwords).encode, captions))
        repeats = [longest_repeat(ids) for ids in spread(spelled)]
        described = {
            "words": subwords,
            "as_written": True,
            "max_length": min(max(map(len, spelled)), MAX_LENGTH),
            "longest_repeat": max(FEWEST_REPEATED, int(np.percentile(repeats, 99, method="higher"))),
            "phrases": phrases_of(samples) if plan.model.concept_map else [],
        }
        return spec.model_copy(update=described)

    def assemble(self, spec: ModelSpec, shared: SharedEncoder) -> AimNetModel:
        return SubwordCaptioner(spec, shared)

    def start(self, model: AimNetModel, plan: Plan, member: Member, train: Batches, facts: FeatureFacts) -> None:
        assert isinstance(model, SubwordCaptioner)
        model.text_encoder = _encoder_of(plan)
        super().start(model, plan, member, train, facts)


class MatchingFamily(_OnTextEncoder):
    def describe(self, plan: Plan, member: Member, samples: Sequence[Sample], spec: ModelSpec) -> ModelSpec:
        answers = frequent_answers(samples)[:MAX_ANSWERS]
        asked = {word for question in set(texts_of(member.task, samples)) for word in split_words(question.casefold())}
        described = {"answers": answers, "question_words": sorted(asked), "text_encoder": _encoder_of(plan).pinned_name}
        is_shared = isinstance(plan, Agreement) and bool(plan.own_parts_of(member))
        return spec.model_copy(update=described | {"own_pooling": plan.features.own_pooling, "is_shared": is_shared})

    def assemble(self, spec: ModelSpec, shared: SharedEncoder) -> AimNetModel:
        return MatchingAnswerer(spec, shared)

    def start(self, model: AimNetModel, plan: Plan, member: Member, train: Batches, facts: FeatureFacts) -> None:
        assert isinstance(model, MatchingAnswerer)
        super().start(model, plan, member, train, facts)
        # In one letter case, so that sites that spell an answer differently mean the same by it.
        model.answer_vectors.copy_(model.text_encoder.embed([answer.casefold() for answer in model.spec.answers]))
        model.text_encoder.embed(texts_of(member.task, spread(train.samples)))  # in full batches, to be remembered


def _encoder_of(plan: Plan) -> TextEncoder:
    return open_text_encoder(plan.features.text_encoder_name, plan.features.own_pooling)
