"""An answerer's second opinion, which knows an image only by its concepts: as scored, and as captions would use them.

It has no weight on image features, so it cannot learn a small site's images by heart. It stays at home.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.blocks import zeroed
from fedaim.aimnet.dropout import Dropout
from fedaim.aimnet.predictor import NEARBY, ConceptPredictor
from fedaim.models.text.encoder import TEXT_SCALE, TextEncoder

SECOND_OPINION_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 0.9)  # a site picks one on its validation split
QUESTION_DROPOUT = 0.4
NAMED = 3.0  # about the score of a concept that an image clearly shows
FIRST_GATES, GATE_SCALE = (0.5, -0.3, 0.3), 0.3  # of the three clues to an answer


class SecondOpinion(nn.Module):
    answer_vectors: Tensor
    weight: Tensor  # its share in the model's answers; 0 while training

    def __init__(self, width: int, encoder: TextEncoder, answers: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.register_buffer("answer_vectors", torch.zeros(answers, encoder.width, dtype=torch.half))
        self.register_buffer("weight", torch.zeros(()))
        self.question = nn.Sequential(Dropout(QUESTION_DROPOUT), nn.Linear(encoder.width, width), nn.GELU())
        self.premise = nn.Linear(9, width)
        self.answer = zeroed(nn.Linear(width, encoder.width))
        self.gates = zeroed(nn.Linear(width, len(FIRST_GATES)))

    def start_from(self, answers: Sequence[str]) -> None:
        self.answer_vectors.copy_(self.encoder.embed([answer.casefold() for answer in answers]))

    def forward(self, questions: Sequence[str], premises: Tensor, clues: Tensor) -> Tensor:
        """Logits, (N, answers). The question says what kind of answer it wants, and how far each clue counts."""
        hidden = self.question(TEXT_SCALE * self.encoder.embed(questions).to(clues.device))
        hidden = hidden + self.premise(premises) * hidden.sigmoid()
        gates = clues.new_tensor(FIRST_GATES) + GATE_SCALE * self.gates(hidden)
        return (self.answer(hidden) @ self.answer_vectors.float().T + (gates[:, None] @ clues)[:, 0]).float()


@torch.no_grad()
def premises_and_clues(
    predictor: ConceptPredictor | None, whole: Tensor, evidence: Tensor, named: Sequence[Sequence[int]]
) -> tuple[Tensor, Tensor]:
    """For N questions: whole (N, F) and evidence (N, concepts + 1) are of their images, and `named` their concepts.

    Premises, (N, 9), say how well an image bears out its question's concepts, which decides "Is there a dog?".
    Clues, (N, 3, concepts + 1), say of each concept: its score, whether the question names it, and how likely a
    caption is to use it near the question's, which decides "What colour is the bus?".
    """
    none = evidence.shape[1] - 1
    rows = [[*reversed(concepts), *[none] * NEARBY][:NEARBY] for concepts in named]
    nearby = torch.tensor(rows, device=evidence.device)
    near = anywhere = unusual = torch.zeros_like(evidence)
    if predictor is not None:
        images, unordered = torch.arange(len(rows), device=nearby.device), torch.ones_like(nearby[:, 0]).bool()
        near, anywhere = (
            _above_chance(predictor.eval()(whole, evidence, images, context, unordered))
            for context in (nearby, torch.full_like(nearby, none))
        )
        unusual = anywhere - _above_chance(predictor.prior.log_softmax(-1))
    is_listed = nearby < none
    is_named = torch.zeros_like(evidence).scatter_(1, nearby, is_listed.to(evidence.dtype))
    premises = [_summary(support.gather(1, nearby), is_listed) for support in (evidence, anywhere, unusual)]
    return torch.cat(premises, dim=1), torch.stack([evidence, NAMED * is_named, near], dim=1)


def _above_chance(log_probs: Tensor) -> Tensor:
    """On about the scale of the concept scores, and with their last column of 0."""
    return F.pad((log_probs + math.log(log_probs.shape[-1])) / 2, (0, 1))


def _summary(support: Tensor, is_listed: Tensor) -> Tensor:
    """(N, NEARBY) > (N, 3): of the question's last concept, the mean and the least. All 0 if it names none."""
    least = torch.where(is_listed, support, support[:, :1]).amin(1)
    return torch.stack([support[:, 0], support.sum(1) / is_listed.sum(1).clamp(min=1), least], dim=1)
