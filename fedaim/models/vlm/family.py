"""Builds a site's vision-language model, and says what training it will take."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, ClassVar

import torch

from fedaim.aimnet.shared import SharedEncoder, initial_encoder
from fedaim.data.samples import Dataset, Sample
from fedaim.data.splits import by_image
from fedaim.errors import FedaimError
from fedaim.features.batches import Batches
from fedaim.features.cache import FeatureCache
from fedaim.features.extraction import FeatureFacts, Features
from fedaim.features.pretrained import Pretrained
from fedaim.machine.terminal import log
from fedaim.models.aimnet_input import AimNetInput
from fedaim.models.building import STATISTICS_IMAGES, bare_spec
from fedaim.models.captioning.beam_search import LENGTH_PENALTY
from fedaim.models.common_texts import Cohorts, common_answers, longest_of_several
from fedaim.models.default_families import MatchingFamily
from fedaim.models.seam import Arm, Cost, Family, Schedule
from fedaim.models.spec import ModelSpec
from fedaim.models.texts import CAPTIONS_PER_STEP
from fedaim.models.vlm.bridge import ImageReader
from fedaim.models.vlm.chat import as_sentence, prompt_for
from fedaim.models.vlm.language import Language, language_of
from fedaim.models.vlm.model import VlmModel, VlmSpec
from fedaim.models.vlm.source import open_vlm, source_of
from fedaim.models.vlm.tower import OwnExtractor, Tower
from fedaim.models.vqa.answerer import MAX_ANSWERS, QUESTIONS_PER_STEP, frequent_answers
from fedaim.settings.base import Task
from fedaim.settings.member import Member, Tuning
from fedaim.settings.model import FeatureSettings, ModelSettings
from fedaim.settings.schema import Plan
from fedaim.settings.stored import with_earlier_values

SPARE_TOKENS = 8  # a reply may be this much longer than the longest that it was taught


class VlmFamily(Family):
    arms: ClassVar[Mapping[str, Arm]] = {
        "downloaded": Arm({}, client={"tuning.bridge": False, "tuning.epochs": 0}),
        "baseline": Arm({}, client={"tuning.bridge": False}),
    }

    def extractor(self, plan: Plan, member: Member) -> FeatureSettings:
        """Without the bridge nothing reads these features, so they are the ones that cost nothing."""
        return plan.features if member.on_aimnet else FeatureSettings(backbone="pixels", frames=plan.features.frames)

    def own_extractor(self, member: Member) -> OwnExtractor:
        assert member.tuning
        return _language(member).route.extractor.taking(member.tuning.frames)

    def pretrained(self, plan: Plan, member: Member) -> list[Pretrained]:
        for_proposals = member.on_aimnet and member.task == "vqa"
        return [source_of(member.language_model), *(MatchingFamily().pretrained(plan, member) if for_proposals else [])]

    def check(self, member: Member, features: Features) -> None:
        _language(member).announce()
        if member.on_aimnet and member.task == "vqa":
            MatchingFamily().check(member, features)

    def schedule(self, plan: Plan, member: Member, images: int) -> Schedule:
        tuning = member.tuning
        assert tuning
        steps = max(1, round(tuning.epochs * images / min(tuning.batch_size, images) / plan.rounds))
        every = math.ceil(plan.rounds / tuning.validations)
        steps = (plan.training.steps or steps) if tuning.epochs else 0
        side = super().schedule(plan, member, images)
        return Schedule(tuning.batch_size, steps, every, tuning.validation_images, side)

    def build(self, plan: Plan, member: Member, train: Batches, facts: FeatureFacts) -> VlmModel:
        assert member.tuning
        language, samples = _language(member), train.samples
        source, longest = language.vlm.source, _longest_replies(language, member, samples)
        reader = _reader(plan, member, train, facts) if member.on_aimnet else None
        spec = VlmSpec(
            decoder=member.decoder,
            tasks=tuple(sorted(longest, key=lambda task: task != member.task)),
            language_model=source.pinned_name,
            language_model_key=source.key,
            tuning=member.tuning,
            adapter_rate=member.tuning.learning_rate / plan.training.learning_rate,
            beam_size=plan.training.beam_size,
            length_penalty=LENGTH_PENALTY,
            longest=longest,
            answers=frequent_answers(sample for sample in samples if sample.question)[:MAX_ANSWERS],
        )
        torch.manual_seed(plan.seed + 2)
        model, shown = VlmModel(spec, reader), member.tuning.frames
        if cut := sum(int(key.partition("-")[2] or 1) > shown for key in train.digests):
            model.notes = (
                f"{member.name}: its language model sees {shown} frames of {cut:,} longer samples (tuning.frames).",
            )
        return model

    def rebuild(self, description: Mapping[str, Any], source: str) -> VlmModel:
        spec = VlmSpec.model_validate(
            {**description, "tuning": with_earlier_values(Tuning, description["tuning"], source)}
        )
        reader: AimNetInput | None = None
        if (bridge := description["bridge"]) and "vqa" in spec.tasks:
            reader = MatchingFamily().rebuild_one(bridge, source)
        elif bridge:
            own = ModelSpec.model_validate(
                {**bridge, "settings": with_earlier_values(ModelSettings, bridge["settings"], source)}
            )
            reader = ImageReader(own, SharedEncoder(own.settings, own.shape))
        model = VlmModel(spec, reader)
        if (key := model.language.vlm.source.key) != spec.language_model_key:
            log.warning("%s: was trained on the model %s, not %s.", source, spec.language_model_key, key)
        return model

    def common_description(self, description: Mapping[str, Any], cohorts: Cohorts) -> dict[str, Any] | None:
        chat, bridge = language_of(open_vlm(description["language_model"])).chat, description["bridge"]
        if bridge and bridge["answers"] and not (bridge := MatchingFamily().common_description(bridge, cohorts)):
            return None

        def most_tokens(samples: Sequence[Sample], task: str) -> int:
            replies = (text for s in samples if bool(s.question) == (task == "vqa") for text in _replies(s))
            return max((len(chat.plain(text)) for text in replies), default=0)

        longest = {
            task: longest_of_several(most_tokens(samples, task) for samples in cohorts) + SPARE_TOKENS
            for task in description["longest"]
        }
        answers = common_answers(description["answers"], cohorts)
        return {**description, "answers": answers, "longest": longest, "bridge": bridge}

    def cost(self, plan: Plan, member: Member, dataset: Dataset) -> Cost:
        """A weight costs two operations a token forwards, and two more backwards, as it needs no gradient itself."""
        assert member.tuning
        language, groups = _language(member), list(by_image(dataset.splits["train"]).values())
        vlm, route, chat = language.vlm, language.route, language.chat
        tower, start = Tower(language.framing).operations(), len(chat.tokens(""))
        for_image = 2 * vlm.sizes.language * (start + language.image_length)

        def operations(group: Sequence[Sample]) -> tuple[int, int]:
            """The times that an image is read, and the operations for its texts."""
            replies = [text for sample in group for text in _replies(sample)[:CAPTIONS_PER_STEP]]
            tokens = sum(len(chat.plain(text)) for text in (*replies, *(prompt_for(s.question) for s in group)))
            return 1 if route.shares_image else len(replies), 2 * vlm.sizes.language * tokens

        some = (operations(group[:QUESTIONS_PER_STEP]) for group in groups[:: 1 + len(groups) // 100])
        readings, for_texts = map(fmean, zip(*some, strict=True))
        forward = readings * for_image + for_texts
        cached, again = (tower, 0.0) if route.shares_image else (0.0, readings * tower)
        adapter = member.tuning.rank * vlm.sizes.language // (2 * vlm.width)
        return Cost(vlm.dtype, cached, 2 * forward + again, forward + again, math.prod(route.cached_shape), adapter)


def _language(member: Member) -> Language:
    return language_of(open_vlm(member.language_model))


def _reader(plan: Plan, member: Member, train: Batches, facts: FeatureFacts) -> AimNetInput:
    first = replace(train, cache=FeatureCache(train.cache.extractor))  # without the model's own tokens
    if asked := first.of_task("vqa"):
        return MatchingFamily().build_one(plan, Member(name=member.name, task="vqa", decoder="matching"), asked, facts)
    spec = bare_spec(plan, member, first, facts)
    reader = ImageReader(spec, initial_encoder(plan.model, spec.shape, plan.seed))
    reader.start_from(facts.text_vectors, first.spread(STATISTICS_IMAGES).stills().float())
    return reader


def _replies(sample: Sample) -> Sequence[str]:
    return [as_sentence(max(sample.references, key=len))] if sample.question else sample.references


def _longest_replies(language: Language, member: Member, samples: Sequence[Sample]) -> dict[Task, int]:
    """By task, in tokens. Raises if a text is more than the model can read."""
    longest: dict[Task, int] = {}
    room = getattr(language.vlm.config.get_text_config(), "max_position_embeddings", math.inf)
    for sample in samples:
        task: Task = "vqa" if sample.question else "captioning"
        length = max(len(language.chat.plain(text)) for text in _replies(sample)) + SPARE_TOKENS
        longest[task] = max(length, longest.get(task, 0))
        if language.image_length + len(language.chat.tokens(prompt_for(sample.question))) + length > room:
            raise FedaimError(
                f"{member.name}: a text about {sample.image} is too long for {language.vlm.source.name}, which reads "
                f"{room:,} tokens. Shorten it, or name another language_model."
            )
    return longest
