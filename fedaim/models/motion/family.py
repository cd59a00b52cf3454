"""Builds the model of clips, and says what it reads and costs."""

import math
from collections.abc import Mapping
from statistics import fmean, median_low
from typing import Any, ClassVar

import torch

from fedaim.aimnet.motion import MotionEncoder
from fedaim.data.samples import Dataset
from fedaim.features.backbones.pixels import SMALL_PATCH, SMALL_PIXELS
from fedaim.features.batches import Batches
from fedaim.features.extraction import FeatureFacts
from fedaim.models.building import texts_of
from fedaim.models.common_texts import Cohorts, common_answers, in_several, longest_of_several
from fedaim.models.motion.model import MotionModel, MotionSpec
from fedaim.models.seam import MIN_STEPS, VALIDATION_IMAGES, Arm, Cost, Family, Schedule
from fedaim.models.spec import MAX_LENGTH
from fedaim.models.text.encoder import open_text_encoder
from fedaim.models.text.subwords import SubwordVocabulary, used_subwords
from fedaim.models.vqa.answerer import MAX_ANSWERS, frequent_answers
from fedaim.settings.base import OTHER_TASK
from fedaim.settings.member import Member
from fedaim.settings.model import SPELLING, FeatureSettings, ModelSettings
from fedaim.settings.schema import Plan
from fedaim.settings.stored import with_earlier_values

FRAMES = 256  # of a clip, unless features.frames is higher
CELL_WIDTH = 3 * SMALL_PATCH**2
SMALL_MODEL_COST = 4  # its thin layers and scans take so many times as long as their multiplications would


class MotionFamily(Family):
    arms: ClassVar[Mapping[str, Arm]] = {"baseline": Arm({"encoder": "none"})}

    def extractor(self, plan: Plan, member: Member) -> FeatureSettings:
        return FeatureSettings(backbone=SMALL_PIXELS, grid=plan.features.grid, frames=max(FRAMES, plan.features.frames))

    def schedule(self, plan: Plan, member: Member, images: int) -> Schedule:
        """Nothing in it is pretrained, so a round is a whole epoch, in half-size batches."""
        training, size = plan.training, math.ceil(plan.training.batch_size / 2)
        steps = training.steps or max(MIN_STEPS, round(images / size))
        return Schedule(size, steps, training.validate_every, VALIDATION_IMAGES)

    def cost(self, plan: Plan, member: Member, dataset: Dataset) -> Cost:
        grid, most = plan.features.grid, self.extractor(plan, member).frames
        frames = fmean(min(most, dataset.lengths.get(image, 1)) for image in dataset.digests)
        with torch.device("meta"):
            weights = sum(weight.numel() for weight in MotionEncoder(plan.model, CELL_WIDTH, grid).parameters())
        forward = SMALL_MODEL_COST * frames * math.ceil(grid / 2) ** 2 * weights / 2
        return Cost(torch.float32, 0, 3 * forward, forward, (1 + grid**2) * CELL_WIDTH, weights)

    def build(self, plan: Plan, member: Member, train: Batches, facts: FeatureFacts) -> MotionModel:
        tasks = tuple(task for task in (member.task, OTHER_TASK[member.task]) if train.of_task(task))
        captions = texts_of("captioning", train.of_task("captioning").samples)
        words = used_subwords(captions, open_text_encoder(SPELLING))
        lengths = list(map(len, map(SubwordVocabulary(words).encode, captions))) or [0]
        answers = frequent_answers(train.of_task("vqa").samples)
        spec = MotionSpec(
            tasks=tasks,
            settings=plan.model,
            grid=plan.features.grid,
            cell_width=CELL_WIDTH,
            answers=answers[:MAX_ANSWERS],
            words=words,
            usual_length=median_low(lengths),
            max_length=min(MAX_LENGTH, max(lengths)),
            beam_size=plan.training.beam_size,
        )
        torch.manual_seed(plan.seed)
        model = self.assemble(spec)
        if len(answers) > MAX_ANSWERS:
            model.notes += (f"{member.name}: of its {len(answers):,} answers, the commonest {MAX_ANSWERS:,} are kept.",)
        if cut := sum(length > MAX_LENGTH for length in lengths):
            model.notes += (f"{member.name}: {cut:,} captions are cut to {MAX_LENGTH:,} words. Shorten them.",)
        return model

    def assemble(self, spec: MotionSpec) -> MotionModel:
        return MotionModel(spec)

    def rebuild(self, description: Mapping[str, Any], source: str) -> MotionModel:
        settings = with_earlier_values(ModelSettings, description["settings"], source)
        return self.assemble(MotionSpec.model_validate({**description, "settings": settings}))

    def common_description(self, description: Mapping[str, Any], cohorts: Cohorts) -> dict[str, Any] | None:
        spec = MotionSpec.model_validate(description)
        vocabulary = SubwordVocabulary(spec.words)
        captions = [[sample for sample in samples if not sample.question] for samples in cohorts]
        spelled = [list(map(vocabulary.encode, texts_of("captioning", samples))) for samples in captions]
        used = in_several(captions, lambda own: (i for t in texts_of("captioning", own) for i in vocabulary.encode(t)))
        kept = {
            "answers": common_answers(spec.answers, cohorts),
            "words": [word for word in spec.words if vocabulary.find(word) in used],
            "max_length": min(spec.max_length, longest_of_several(max(map(len, own), default=0) for own in spelled)),
        }
        if (spec.answers and not kept["answers"]) or (spec.words and not kept["words"]):
            return None
        return spec.model_copy(update=kept).model_dump(mode="json")
