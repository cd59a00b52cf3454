"""A site's vision-language model: the frozen weights, its adapter and its bridge."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from pydantic import BaseModel
from torch import Tensor, nn

from fedaim.aimnet.map_learning import MapTeacher
from fedaim.data.samples import Sample
from fedaim.errors import FedaimError
from fedaim.features.batches import Batches, Groups, of_task
from fedaim.features.seen import Seen
from fedaim.models.abilities import CANNOT_LOOK, Explaining, Explanation, Pass, Tuned, UsesMap, Validation
from fedaim.models.aimnet_input import AimNetInput
from fedaim.models.encoded import Encoded
from fedaim.models.seam import LocalModel, Loss
from fedaim.models.text.spelling import spelling_vectors
from fedaim.models.texts import CAPTIONS_PER_STEP, some_of
from fedaim.models.two_tasks import on_task
from fedaim.models.vlm.adapter import add_adapter
from fedaim.models.vlm.bridge import PROPOSAL_WEIGHTS, Bridge
from fedaim.models.vlm.chat import Spellings, as_sentence, prompt_for
from fedaim.models.vlm.exporting import write_plain
from fedaim.models.vlm.language import language_of
from fedaim.models.vlm.route import Exchange, Shown
from fedaim.models.vlm.search import Beams
from fedaim.models.vlm.source import open_vlm
from fedaim.models.vlm.tower import OwnExtractor
from fedaim.models.vlm.writer import Writer
from fedaim.models.vqa.answerer import QUESTIONS_PER_STEP
from fedaim.settings.base import Task
from fedaim.settings.member import Tuning
from fedaim.storage.checkpoints import State

CLEARLY_WORSE = 0.95  # of the validation score without the bridge
_LEFT_OFF = "The bridge is left off"


class VlmSpec(BaseModel):
    decoder: str
    tasks: tuple[Task, ...]
    language_model: str
    language_model_key: str
    tuning: Tuning
    adapter_rate: float  # a multiple of the plan's learning rate
    beam_size: int
    length_penalty: float = 0.0  # for captions
    longest: dict[Task, int]  # tokens of a reply
    answers: list[str]  # as the site spells them


class VlmModel(LocalModel, Tuned, UsesMap, Explaining):
    """The frozen network is no submodule of this, so nothing that saves or sends weights can reach it."""

    bridge_is_on: Tensor
    validated: Tensor  # with the bridge and without it
    _remembered: dict[object, list[dict[str, float]]] | None = None  # replies, while only the proposals change

    def __init__(self, spec: VlmSpec, reader: AimNetInput | None) -> None:
        super().__init__()
        self.spec, self.tasks = spec, spec.tasks
        self.language = language_of(open_vlm(spec.language_model))
        self.chat, self.route = self.language.chat, self.language.route
        self.network: Any
        vars(self)["network"] = self.language.vlm.network()
        self.adapter, self.bridge = add_adapter(self.network, spec.tuning.rank), None
        self.writer = Writer(self.network, self.language, Spellings(spec.answers), spec.longest)
        if reader:
            self.bridge, self.input_shape = Bridge(reader, self.language.vlm.width), reader.spec.shape
        if spec.tuning.gradient_checkpointing:
            decoder = self.network.get_decoder()  # the method's name depends on the release
            enable = getattr(decoder, "activation_checkpointing_enable", None) or decoder.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        self.register_buffer("bridge_is_on", torch.tensor(float(self.bridge is not None)))
        self.register_buffer("validated", torch.zeros(2))
        self.to(self.language.vlm.device)

    def train(self, mode: bool = True) -> "VlmModel":
        self.network.get_decoder().train(mode)
        return super().train(mode)

    def description(self) -> dict[str, Any]:
        bridge = self.bridge and self.bridge.reader.spec.model_dump(mode="json")
        return {**self.spec.model_dump(mode="json"), "bridge": bridge, "path": self.route.name}

    def own_extractor(self) -> OwnExtractor:
        return self.route.extractor.taking(self.spec.tuning.frames)

    def _see(self, seen: Seen) -> tuple[list[Shown], Encoded | None]:
        """Each sample's images, and aimNet's output."""
        assert seen.own
        encoded = None
        corrections: Iterable[Tensor | None] = [None] * len(seen)
        if self.bridge and self.bridge_is_on:
            encoded = self.bridge.reader.encode(seen, every_region=True)
            corrections = self.bridge.correction(encoded, self.language.image_tokens)
        return list(map(Shown, seen.own.each(), corrections)), encoded

    # Training

    def passes(self, groups: Groups) -> list[Pass]:
        """Each has the share of the batch's reply tokens that it holds, so that their sum is the mean over tokens."""
        drawn, size = list(enumerate(map(_drawn, groups))), self.spec.tuning.images_per_pass
        if not self.route.shares_image:  # each text brings its own copy of the image into memory
            drawn = [(image, [one]) for image, group in drawn for one in _one_text_each(group)]
        counts = [sum(len(self.chat.exchange(*texts)[1]) for texts in _exchanges(group)) for _, group in drawn]
        order = sorted(range(len(drawn)), key=counts.__getitem__)  # like lengths need less padding
        parts = [order[start : start + size] for start in range(0, len(order), size)]
        return [
            Pass([drawn[i][0] for i in part], [drawn[i][1] for i in part], sum(counts[i] for i in part) / sum(counts))
            for part in parts
        ]

    def loss(self, seen: Seen, groups: Groups) -> Tensor:
        (shown, encoded), size = self._see(seen), self.spec.tuning.images_per_pass
        groups = [_drawn(group) for group in groups]
        taught, parts = list(map(_exchanges, groups)), (slice(i, i + size) for i in range(0, len(groups), size))
        loss = torch.cat([self.route.token_losses(self.network, shown[part], taught[part]) for part in parts]).mean()
        if self.bridge and encoded:
            texts = (" ".join(text for s in group for text in (s.question, *s.references)) for group in groups)
            loss = loss + self.bridge.reader.detector_loss(encoded, texts)
        return loss

    def side_losses(self) -> Sequence[Loss]:
        answerer = self.bridge and self.bridge.answerer
        return [partial(on_task, "vqa", answerer.loss)] if answerer else []

    def shareable(self) -> dict[str, nn.Parameter]:
        """The names hold a mark of the frozen weights, so that adapters of different models are never averaged."""
        own, mark, shared = self.trainable().items(), self.spec.language_model_key[-8:], "bridge.reader.shared."
        # Not every captioning site has an answerer.
        at_home = (shared, "bridge.reader.embedding" if self.tasks[0] == "vqa" else "bridge.reader.")
        decoder = {f"decoder.{mark}.{name}": p for name, p in own if not name.startswith(at_home)}
        return {name.removeprefix(shared): p for name, p in own if name.startswith(shared)} | decoder

    def rate_of(self, parameter: str) -> float:
        if self.bridge and self.bridge.answerer and parameter.startswith("bridge.reader."):
            return self.bridge.answerer.rate_of(parameter.removeprefix("bridge.reader."))
        return self.spec.adapter_rate if parameter.startswith("adapter.") else 1.0

    def statistics(self) -> dict[str, Tensor]:
        own = self.bridge.reader.statistics() if self.bridge else {}
        return {f"bridge.reader.{name}": tensor for name, tensor in own.items()}

    def map_teacher(self, train: Batches) -> MapTeacher | None:
        return self.bridge.reader.map_teacher(train) if self.bridge else None

    def calibrate(self, train: Batches, judge: Validation) -> float | None:
        """Picks the weight of the bridge's proposals, and turns the bridge off if it clearly does harm."""
        if self.bridge is None:
            return None
        self.bridge_is_on.fill_(1)  # a pooled model is calibrated for one site after another
        self.notes = tuple(note for note in self.notes if not note.startswith(_LEFT_OFF))
        weight, self._remembered, map_weight = self.bridge.proposal_weight, {}, None
        if self.bridge.answerer and self.tasks[0] == "vqa":  # the concept map sways the proposals
            weight.fill_(1)
            map_weight = self.bridge.answerer.calibrate(train, judge)

        def score_with(value: float) -> float:
            weight.fill_(value)
            return judge.validate()

        scores = {value: score_with(value) for value in PROPOSAL_WEIGHTS[: None if self.tasks[0] == "vqa" else 1]}
        chosen, self._remembered = max(scores, key=scores.__getitem__), None
        self.bridge_is_on.fill_(0)
        bridged, bare = scores[chosen], score_with(chosen)
        self.validated.copy_(torch.tensor([bridged, bare]))
        if bridged < CLEARLY_WORSE * bare:
            self.notes += (f"{_LEFT_OFF}: the model validates at {bridged:.1f} with it and {bare:.1f} without.",)
            return None
        self.bridge_is_on.fill_(1)
        return map_weight

    def state(self) -> State:
        return State(self.weights(), {"language_model": self.spec.language_model_key})

    def restore(self, state: State) -> None:
        if state.values["language_model"] != self.spec.language_model_key:
            raise FedaimError(
                f"{self.spec.language_model}: its weights have changed since this run began. Put the earlier ones "
                "back, or choose another --out."
            )
        super().restore(state)

    # Use

    def predict(self, seen: Seen, groups: Groups, quick: bool = False) -> list[str]:
        beams = {"vqa": Beams(1), "captioning": Beams(1) if quick else self._caption_beams()}
        return [max(found, key=found.__getitem__) for found in self._chances(seen, groups, beams)]

    def _caption_beams(self) -> Beams:
        return Beams(self.spec.beam_size, self.spec.beam_size, self.spec.length_penalty)

    def rank(self, seen: Seen, groups: Groups, top: int) -> list[dict[str, float]]:
        every = self._chances(seen, groups, {"vqa": Beams(top, top), "captioning": self._caption_beams()})
        return [dict(sorted(found.items(), key=lambda item: -item[1])[:top]) for found in every]

    def _chances(self, seen: Seen, groups: Groups, beams: Mapping[str, Beams]) -> list[dict[str, float]]:
        """For each sample, its likeliest texts."""
        shown, encoded = self._see(seen)
        samples = [sample for group in groups for sample in group]
        remembered = {} if self._remembered is None else self._remembered
        if (key := tuple(samples)) not in remembered:
            remembered[key] = self.writer.replies(shown, groups, beams)
        chances = list(remembered[key])
        asked = [place for place, sample in enumerate(samples) if sample.question]
        if self.bridge and self.bridge.proposal_weight and encoded and asked:
            images, questions = of_task(groups, "vqa")
            some = encoded.of(torch.tensor(images, device=self.device))
            for place, mixed in zip(
                asked, self.bridge.with_proposals(some, questions, [chances[i] for i in asked]), strict=True
            ):
                chances[place] = mixed
        return chances

    def explain(self, seen: Seen, predictions: Sequence[str]) -> list[Explanation]:
        if self.bridge is None:
            return [Explanation() for _ in predictions]
        return list(map(Explanation, self.bridge.reader.noticed(seen)))

    def image_vectors(self, seen: Seen) -> Tensor:
        if self.bridge:
            return self.bridge.reader.listed.images(seen)
        assert seen.own
        return seen.own.mean_frame().float().mean(1)

    def question_vectors(self, questions: Sequence[str]) -> Tensor:
        answerer = self.bridge and self.bridge.answerer
        return answerer.question_vectors(questions) if answerer else spelling_vectors(questions)

    def concepts_behind(self, seen: Seen, said: Sample) -> list[str]:
        """Those behind the bridge's proposal. The language model's own reasons cannot be named."""
        if not (said.question and self.bridge and self.bridge.answerer and self.bridge.proposal_weight):
            return []
        return self.bridge.answerer.concepts_behind(seen, said)

    def look(self, pictures: Sequence[Image], seen: Seen, said: Sample) -> Image:
        raise FedaimError(CANNOT_LOOK)

    def row_names(self) -> dict[str, Sequence[str]]:
        rows = self.bridge.reader.spec.rows_of_texts if self.bridge else {}
        return {f"bridge.reader.{name}": texts for name, texts in rows.items()}

    def export_plain(self, folder: Path) -> dict[str, Any]:
        beams = Beams(1) if self.tasks == ("vqa",) else self._caption_beams()
        facts = write_plain(self.language, self.adapter, folder, beams, max(self.spec.longest.values()))
        return facts | {"validated": self.validated.tolist() if self.bridge_is_on else None}


def _exchanges(group: Sequence[Sample]) -> list[Exchange]:
    """An image's prompts and replies. A question is taught its commonest answer."""
    return [
        (prompt_for(one.question), as_sentence(_commonest(one.references)) if one.question else one.references[0])
        for one in _one_text_each(group)
    ]


def _commonest(answers: Sequence[str]) -> str:
    return max(answers, key=answers.count)


def _one_text_each(group: Sequence[Sample]) -> list[Sample]:
    each = ([s] if s.question else [Sample(0, "", (caption,)) for caption in s.references] for s in group)
    return [one for samples in each for one in samples]


def _drawn(group: Sequence[Sample]) -> list[Sample]:
    """As many of an image's texts as one step takes."""
    captions = [Sample(0, "", tuple(some_of(s.references, CAPTIONS_PER_STEP))) for s in group if not s.question]
    return [*captions, *some_of([sample for sample in group if sample.question], QUESTIONS_PER_STEP)]
