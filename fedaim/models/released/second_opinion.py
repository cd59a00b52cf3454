"""An answerer's second opinion, which knows an image only by its concepts: as scored, and as captions use them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.models.encoded import Encoded
from fedaim.models.released.predictor import ConceptPredictor
from fedaim.models.text.encoder import TEXT_SCALE, TextEncoder

NAMED = 3.0  # about the score of a concept that an image clearly shows
FIRST_GATES, GATE_SCALE = (0.5, -0.3, 0.3), 0.3  # of the three clues to an answer


class SecondOpinion(nn.Module):
    answer_vectors: Tensor
    weight: Tensor  # its share in the model's answers

    def __init__(self, width: int, encoder: TextEncoder, answers: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.register_buffer("answer_vectors", torch.zeros(answers, encoder.width, dtype=torch.half))
        self.register_buffer("weight", torch.zeros(()))
        self.question = nn.Sequential(nn.Identity(), nn.Linear(encoder.width, width), nn.GELU())
        self.premise, self.answer = nn.Linear(9, width), nn.Linear(width, encoder.width)
        self.gates = nn.Linear(width, len(FIRST_GATES))

    def forward(self, questions: Sequence[str], premises: Tensor, clues: Tensor) -> Tensor:
        """Logits, (N, answers). The question says what kind of answer it wants, and how far each clue counts."""
        hidden = self.question(TEXT_SCALE * self.encoder.embed(questions).to(clues.device))
        hidden = hidden + self.premise(premises) * hidden.sigmoid()
        gates = clues.new_tensor(FIRST_GATES) + GATE_SCALE * self.gates(hidden)
        return (self.answer(hidden) @ self.answer_vectors.float().T + (gates[:, None] @ clues)[:, 0]).float()


def premises_and_clues(
    predictor: ConceptPredictor | None, encoded: Encoded, images: Tensor, named: Tensor
) -> tuple[Tensor, Tensor]:
    """For N questions about `images`, which name the concepts `named`.

    Premises, (N, 9), say how well an image bears out its question's concepts. Clues, (N, 3, concepts + 1), say of each
    concept: its score, whether the question names it, and how likely a caption is to use it near the question's.
    """
    assert encoded.evidence is not None
    evidence = encoded.evidence[images]
    none = evidence.shape[1] - 1
    near = anywhere = unusual = torch.zeros_like(evidence)
    if predictor is not None:
        contexts = named, torch.full_like(named, none)
        near, anywhere = (_above_chance(predictor(encoded, images, context, False)) for context in contexts)
        unusual = anywhere - _above_chance(predictor.prior.log_softmax(-1))
    is_listed = named < none
    is_named = torch.zeros_like(evidence).scatter_(1, named, is_listed.to(evidence.dtype))
    premises = [_summary(support.gather(1, named), is_listed) for support in (evidence, anywhere, unusual)]
    return torch.cat(premises, dim=1), torch.stack([evidence, NAMED * is_named, near], dim=1)


def _above_chance(log_probs: Tensor) -> Tensor:
    """On about the scale of the concept scores, and with their last column of 0."""
    return F.pad((log_probs + math.log(log_probs.shape[-1])) / 2, (0, 1))


def _summary(support: Tensor, is_listed: Tensor) -> Tensor:
    """(N, NEARBY) > (N, 3): of the question's last concept, the mean and the least. All 0 if it names none."""
    least = torch.where(is_listed, support, support[:, :1]).amin(1)
    return torch.stack([support[:, 0], support.sum(1) / is_listed.sum(1).clamp(min=1), least], dim=1)
