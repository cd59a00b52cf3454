"""What a site's training samples decide of its untrained model: its words, its sizes and its statistics."""

from collections.abc import Sequence
from typing import TypeVar

from fedaim.aimnet.shared import InputShape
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
from fedaim.models.on_aimnet import AimNetModel
from fedaim.models.spec import MAX_LENGTH, ModelSpec
from fedaim.models.vocabulary import frequent_words
from fedaim.models.vqa.answerer import frequent_answers
from fedaim.models.vqa.classifying import MAX_ANSWERS
from fedaim.settings.base import Task
from fedaim.settings.member import Member
from fedaim.settings.schema import Plan

STATISTICS_IMAGES, STATISTICS_TEXTS = 500, 50_000
LARGE_SITE = 1_000  # training images
T = TypeVar("T")


def texts_of(task: Task, samples: Sequence[Sample]) -> list[str]:
    """Those that a model goes through word by word: questions, or captions."""
    return [s.question for s in samples] if task == "vqa" else [text for s in samples for text in s.references]


def spread(items: Sequence[T]) -> Sequence[T]:
    """Enough for statistics, from all over."""
    return items[:: 1 + len(items) // STATISTICS_TEXTS]


def bare_spec(plan: Plan, member: Member, train: Batches, facts: FeatureFacts) -> ModelSpec:
    """With no words or answers yet."""
    if not any(map(split_words, texts_of(member.task, train.samples))):
        raise FedaimError(f"{member.name}: its training texts hold no words. Check the annotation file.")
    width = train.take([0])[0].frames.shape[-1] - (facts.labels is not None)  # a label's number is no feature
    return ModelSpec(
        task=member.task,
        decoder=member.decoder,
        settings=plan.model,
        shape=InputShape(width, plan.features.grid, len(facts.concepts), facts.zero_shot),
        concepts=facts.concepts,
        words=[],
        max_length=MAX_LENGTH,
        beam_size=plan.training.beam_size,
        on_pixels=plan.features.backbone == "pixels",
        of_large_site=len(train) >= LARGE_SITE,
        labels=facts.labels,
    )


def paper_spec(member: Member, samples: Sequence[Sample], bare: ModelSpec) -> ModelSpec:
    is_vqa, texts, spec = member.task == "vqa", texts_of(member.task, samples), bare.model_copy()
    spec.words, spec.answers = frequent_words(texts), frequent_answers(samples)[:MAX_ANSWERS] if is_vqa else []
    if member.share_decoder:
        _put_public_words_first(spec)
    if not is_vqa:
        spec.max_length = min(MAX_LENGTH, max(len(split_words(text)) for text in texts))
    if member.decoder == "nbt":
        spec.object_names = _object_names(member, spec.labels, samples, spec.words[: -spec.home_words or None])
    if member.language_model:
        spec.language_model = size_of(Pretrained(member.language_model, "language_model"))
    return spec


def _put_public_words_first(spec: ModelSpec) -> None:
    """The weights of the public ones have the same shape at every site. Those of the rest stay at home."""
    words = public_words(spec.concepts)
    answers = public_answers(spec.concepts) if spec.answers else []
    known_words, known_answers = set(words), {answer.casefold() for answer in answers}
    own_words = [word for word in spec.words if word.lower() not in known_words]
    own_answers = [answer for answer in spec.answers if answer.casefold() not in known_answers]
    spec.words, spec.home_words = words + own_words, len(own_words)
    spec.answers, spec.home_answers = answers + own_answers, len(own_answers)


def start_from_site(model: AimNetModel, member: Member, train: Batches, facts: FeatureFacts) -> None:
    samples = train.samples
    model.start_from(facts.text_vectors, train.spread(STATISTICS_IMAGES).stills().float())
    # A shared weight's start is sent to the server, so it must not show the site's frequencies.
    if isinstance(model, Captioner) and not (member.share_decoder and "decoder.word_bias" in model.shareable()):
        model.start_from_frequencies(spread(texts_of(member.task, samples)))
    if member.language_model and isinstance(model, LanguageModelCaptioner):
        model.start_from_language_model(Pretrained(member.language_model, "language_model"))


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


def public_answers(concepts: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(["yes", "no", *map(str, range(21)), *concepts]))


def public_words(concepts: Sequence[str]) -> list[str]:
    plurals = map(plural, concepts)
    return list(dict.fromkeys([*common_words(), *concepts, *(p for p in plurals if not p.endswith("ings"))]))
