"""Makes a site's untrained model from its training samples."""

from collections.abc import Sequence

import numpy as np
import torch

from fedaim.aimnet.shared import InputShape, SharedEncoder, initial_encoder
from fedaim.clients.batches import Batches
from fedaim.clients.captioning.captioner import Captioner
from fedaim.clients.features import Concepts
from fedaim.clients.site_model import MAX_LENGTH, ModelSpec, SiteModel
from fedaim.clients.vocabulary import frequent_words
from fedaim.clients.vqa.answerer import Answerer, frequent_answers
from fedaim.config import Member, Plan
from fedaim.data.word_lists import common_words
from fedaim.errors import FedaimError
from fedaim.words import split_words

STATISTICS_IMAGES = 500


def model_for(spec: ModelSpec, shared: SharedEncoder) -> SiteModel:
    return (Captioner if spec.task == "captioning" else Answerer)(spec, shared)


def new_model(plan: Plan, member: Member, train: Batches, concepts: Concepts) -> SiteModel:
    samples, some_features = train.samples, train.spread(STATISTICS_IMAGES).features().float()
    is_vqa = member.task == "vqa"
    texts = [s.question for s in samples] if is_vqa else [text for s in samples for text in s.references]
    words, answers = frequent_words(texts), frequent_answers(samples) if is_vqa else []
    if not words:
        raise FedaimError(f"{member.name}: its training texts hold no words. Check the annotation file.")
    if member.share_decoder:
        words = _public_words(concepts.words)
        answers = ["yes", "no", *map(str, range(21)), *concepts.words] if is_vqa else []
    # Batches are padded to their longest text, so the longest hundredth is cut.
    lengths = [len(split_words(text)) for text in texts[:: 1 + len(texts) // 20_000]]
    spec = ModelSpec(
        task=member.task,
        decoder=member.decoder,
        settings=plan.model,
        shape=InputShape(some_features.shape[-1], plan.features.grid, len(concepts.words), concepts.zero_shot),
        concepts=concepts.words,
        words=words,
        answers=list(dict.fromkeys(answers)),
        max_length=int(np.clip(np.percentile(lengths, 99, method="higher"), 1, MAX_LENGTH)),
        beam_size=plan.training.beam_size,
    )
    shared = initial_encoder(plan.model, spec.shape, plan.seed)
    torch.manual_seed(plan.seed + 1)
    model = model_for(spec, shared)
    model.start_from(concepts.text_vectors, some_features)
    return model


def _public_words(concepts: Sequence[str]) -> list[str]:
    plurals = [word + ("es" if word.endswith(("s", "x", "ch", "sh")) else "s") for word in concepts]
    return list(dict.fromkeys([*common_words(), *concepts, *(p for p in plurals if not p.endswith("ings"))]))
