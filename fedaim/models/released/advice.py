"""Converts the weights of an earlier release as they load, and lets the parts that it consulted have their say."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.models.captioning.beam_search import State, Step
from fedaim.models.encoded import Encoded
from fedaim.models.released.predictor import ConceptPredictor, blend, padded
from fedaim.models.released.second_opinion import SecondOpinion, premises_and_clues
from fedaim.models.spec import ModelSpec
from fedaim.models.text.encoder import open_text_encoder
from fedaim.models.vocabulary import SPECIALS, ConceptIndex

AS_IN_CAPTIONS = {"1": "one", "2": "two", "3": "three", "4": "four", "5": "five", "6": "six"}
_RENAMED = {"shared.predictor.": "advice.predictor.", "home_opinion.": "advice.opinion.", "reliance": "advice.reliance"}


def convert(model: Any, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A reader's hook before `load_state_dict`. A part that has no say in the outputs is dropped."""
    # In release 0.1, a shared decoder had no rows for the site's own words. They keep their start.
    for name, start in model.named_parameters():
        if name.startswith("home_"):
            weights.setdefault(prefix + name, start.detach().cpu())
    if adapter := _take(weights, f"{prefix}shared.adapter."):
        shifts = F.linear(F.pad(adapter["meanings"], (0, 0, 0, 1))[model.row_concepts.cpu()], adapter["weight"])
        for name, rows in zip(
            ("embedding", "home_embedding"), shifts.tensor_split([len(model.embedding)]), strict=True
        ):
            if len(rows):
                weights[prefix + name] = weights[prefix + name] + rows
    for old, new in _RENAMED.items():
        weights.update({prefix + new + name: tensor for name, tensor in _take(weights, prefix + old).items()})
    advice = _take(weights, f"{prefix}advice.")
    model.advice = None
    if advice.get("reliance") or advice.get("opinion.weight"):
        weights.update({f"{prefix}advice.{name}": tensor for name, tensor in advice.items()})
        model.advice = Advice(model.spec, "predictor.prior" in advice).to(model.embedding.device).requires_grad_(False)


def _take(weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): weights.pop(name) for name in list(weights) if name.startswith(prefix)}


class Advice(nn.Module):
    reliance: Tensor  # the predictor's weight

    def __init__(self, spec: ModelSpec, has_predictor: bool) -> None:
        super().__init__()
        width, self.none, self.index = spec.settings.width, len(spec.concepts), ConceptIndex(spec.concepts)
        self.register_buffer("reliance", torch.zeros(()))
        self.predictor = ConceptPredictor(width, spec.shape.feature_width, self.none) if has_predictor else None
        self.opinion = None
        if spec.second_opinion:
            self.opinion = SecondOpinion(width, open_text_encoder(spec.second_opinion), len(spec.answers))
        said = (self.index.find_all(AS_IN_CAPTIONS.get(answer, answer)) for answer in spec.answers)
        self.answer_concepts = [concepts[-1] if concepts else self.none for concepts in said]

    def on_answers(self, own: Tensor, encoded: Encoded, questions: Sequence[Sequence[str]]) -> Tensor:
        images = torch.tensor([image for image, texts in enumerate(questions) for _ in texts], device=own.device)
        texts, columns = [text for texts in questions for text in texts], images.new_tensor(self.answer_concepts)
        named = padded([self.index.find_all(text)[::-1] for text in texts], self.none, own.device)
        if self.opinion is not None and self.opinion.weight:
            premises, clues = premises_and_clues(self.predictor, encoded, images, named)
            return own.lerp(self.opinion(texts, premises, clues[..., columns]), self.opinion.weight).log_softmax(-1)
        assert self.predictor is not None
        return blend(own, columns, self.predictor(encoded, images, named, False), 1, float(self.reliance))

    def on_words(self, step: Step, encoded: Encoded, word_concepts: Tensor) -> Step:
        """The state gains one part: each beam's latest concepts."""
        predictor, none, weight = self.predictor, self.none, float(self.reliance)
        assert predictor is not None
        concepts = F.pad(word_concepts[len(SPECIALS) :], (len(SPECIALS), 0), value=none)

        def blended(last: Tensor, state: State, is_first: bool) -> tuple[Tensor, State]:
            said = concepts[last].view(-1, 1)
            nearby = padded([[]] * len(last), none, last.device) if is_first else state[-1]
            nearby = torch.where(said == none, nearby, torch.cat([said, nearby[:, :-1]], dim=1))
            images = torch.arange(len(last), device=last.device).repeat_interleave(last.shape[1])
            own, state = step(last, state[:-1], is_first)
            swayed = blend(own.flatten(0, 1), concepts, predictor(encoded, images, nearby, True), 1 - weight, weight)
            return swayed.view_as(own), (*state, nearby)

        return blended
