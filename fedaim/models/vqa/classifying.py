"""The paper's answerer: it reads the site's words, and has a weight for each of its answers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.blocks import zeroed
from fedaim.aimnet.shared import SharedEncoder
from fedaim.features.regions import BOX
from fedaim.models.aimnet_input import rows_apart
from fedaim.models.encoded import Encoded
from fedaim.models.spec import ModelSpec
from fedaim.models.texts import pad_texts
from fedaim.models.vocabulary import PAD, UNKNOWN
from fedaim.models.vqa.answerer import Answerer

MAX_ANSWERS = 3_000


class ClassifyingAnswerer(Answerer):
    answer_rows: Tensor

    def __init__(self, spec: ModelSpec, shared: SharedEncoder, decoder: nn.Module) -> None:
        super().__init__(spec, shared, decoder)
        width = spec.settings.width
        self.classifier = zeroed(nn.Linear(width, len(spec.answers) - spec.home_answers))
        self.home_classifier = zeroed(nn.Linear(width, spec.home_answers)) if spec.home_answers else None
        self.register_buffer("answer_rows", F.pad(self.concept_rows, (0, 1))[self.answer_concepts], persistent=False)

    def row_names(self) -> dict[str, Sequence[str]]:
        answers, own = self.spec.answers, self.spec.home_answers
        weights, biases = (rows_apart(f"classifier.{kind}", answers, own) for kind in ("weight", "bias"))
        return super().row_names() | weights | biases

    def logits(self, encoded: Encoded, questions: Sequence[Sequence[str]]) -> Tensor:
        ids = pad_texts([[self._ids(text) for text in texts] for texts in questions], encoded.memory.device)
        words, lengths = encoded.embed(ids), (ids != PAD).sum(-1)
        if encoded.evidence is not None:
            shown = encoded.evidence.gather(1, self.row_concepts[ids].flatten(1)).view_as(ids)
            words = words + shown[..., None] * self.seen
        boxes = None if encoded.regions is None else encoded.regions[..., BOX]
        question, joint = self.decoder(encoded.memory, words, lengths.clamp(min=1), boxes)
        # An answer that is a concept starts out near answers of like meaning.
        is_concept = self.answer_rows[:, None] != PAD
        logits = self._classify(joint) + joint @ (F.embedding(self.answer_rows, encoded.word_vectors) * is_concept).T
        if encoded.evidence is not None:
            logits = logits + (0.5 + self.evidence_gate(question)) * encoded.evidence[:, None, self.answer_concepts]
        return logits[lengths > 0].float()

    def _classify(self, joint: Tensor) -> Tensor:
        logits = self.classifier(joint)
        return logits if self.home_classifier is None else torch.cat([logits, self.home_classifier(joint)], dim=-1)

    def _ids(self, question: str) -> list[int]:
        return self.vocabulary.encode(question)[: self.spec.max_length] or [UNKNOWN]

    def doubts(self, question: str) -> list[str]:
        if any(word != UNKNOWN for word in self._ids(question)):
            return []
        return [f"This model knows no word of the question {question!r:.80}, so its answer is a guess."]
