"""Makes a site's untrained model from its training samples."""

from collections.abc import Sequence

import numpy as np
import torch

from fedaim.aimnet.shared import InputShape, initial_encoder
from fedaim.data.object_names import Name, names_of
from fedaim.data.samples import Sample
from fedaim.data.word_lists import common_words
from fedaim.data.words import plural, split_words
from fedaim.errors import FedaimError
from fedaim.features.batches import Batches
from fedaim.features.extraction import FeatureFacts
from fedaim.features.pretrained import Pretrained
from fedaim.models.captioning.captioner import Captioner
from fedaim.models.captioning.language_model import LanguageModelCaptioner, size_of
from fedaim.models.decoders import model_for
from fedaim.models.on_aimnet import AimNetModel
from fedaim.models.spec import MAX_LENGTH, ModelSpec
from fedaim.models.vocabulary import frequent_words
from fedaim.models.vqa.answerer import frequent_answers
from fedaim.settings.member import Member
from fedaim.settings.schema import Plan

STATISTICS_IMAGES, STATISTICS_TEXTS = 500, 50_000


def untrained_model(plan: Plan, member: Member, train: Batches, facts: FeatureFacts) -> AimNetModel:
    samples, some_features = train.samples, train.spread(STATISTICS_IMAGES).features().float()
    is_vqa = member.task == "vqa"
    texts = [s.question for s in samples] if is_vqa else [text for s in samples for text in s.references]
    words, answers = frequent_words(texts), frequent_answers(samples) if is_vqa else []
    if not words:
        raise FedaimError(f"{member.name}: its training texts hold no words. Check the annotation file.")
    if member.share_decoder:
        words = _public_words(facts.concepts)
        answers = ["yes", "no", *map(str, range(21)), *facts.concepts] if is_vqa else []
    # Batches are padded to their longest text, so the longest hundredth is cut.
    some_texts = texts[:: 1 + len(texts) // STATISTICS_TEXTS]
    lengths = [len(split_words(text)) for text in some_texts]
    width = some_features.shape[-1] - (facts.labels is not None)  # a label's number is no feature
    language_model = Pretrained(member.language_model, "language_model") if member.language_model else None
    spec = ModelSpec(
        task=member.task,
        decoder=member.decoder,
        settings=plan.model,
        shape=InputShape(width, plan.features.grid, len(facts.concepts), facts.zero_shot),
        concepts=facts.concepts,
        words=words,
        answers=list(dict.fromkeys(answers)),
        max_length=int(np.clip(np.percentile(lengths, 99, method="higher"), 1, MAX_LENGTH)),
        beam_size=plan.training.beam_size,
        labels=facts.labels,
        object_names=_object_names(member, facts.labels, samples, words) if member.decoder == "nbt" else [],
        language_model=size_of(language_model) if language_model else None,
    )
    shared = initial_encoder(plan.model, spec.shape, plan.seed)
    # Decoders that start alike ask alike things of the shared encoder.
    torch.manual_seed(plan.seed + 1)
    model = model_for(spec, shared)
    outputs = (text for sample in samples[:: 1 + len(samples) // STATISTICS_TEXTS] for text in sample.references)
    model.start_from(facts.text_vectors, some_features, outputs)
    if isinstance(model, Captioner) and not member.share_decoder:  # a shared decoder's start is sent to the server
        model.start_from_frequencies(some_texts)
    if language_model and isinstance(model, LanguageModelCaptioner):
        model.start_from_language_model(language_model)
    return model


def _object_names(member: Member, labels: list[str] | None, samples: Sequence[Sample], words: list[str]) -> list[Name]:
    # A shared decoder's shape must not depend on the site's data.
    own = set() if member.share_decoder else {found.category for sample in samples for found in sample.objects}
    known = {word.lower() for word in words}
    names = {name for category in labels or own for name in names_of(category) if known.intersection(name)}
    if not names:
        raise FedaimError(
            f"{member.name}: its captions name none of the objects that nbt could point at. Name a file of true "
            "boxes in `boxes` if the regions have no labels, or choose another decoder."
        )
    return sorted(names)


def _public_words(concepts: Sequence[str]) -> list[str]:
    plurals = map(plural, concepts)
    return list(dict.fromkeys([*common_words(), *concepts, *(p for p in plurals if not p.endswith("ings"))]))
