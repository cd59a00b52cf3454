"""The concept predictor: which listed word a caption uses, given the image and the listed words near it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.models.encoded import Encoded

NEARBY = 6  # concepts of context
OUTPUT_SCALE, REPEAT_PENALTY, TINY = 3.0, 3.0, 1e-30


class ConceptPredictor(nn.Module):
    meanings: Tensor
    prior: Tensor

    def __init__(self, width: int, feature_width: int, concepts: int) -> None:
        super().__init__()
        self.register_buffer("meanings", torch.zeros(concepts, width))
        self.register_buffer("prior", torch.zeros(concepts))
        self.image = nn.Sequential(nn.Identity(), nn.Linear(feature_width, width))
        self.context = nn.Linear(4 * width, width, bias=False)
        self.mix = nn.Sequential(nn.Linear(2 * width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.norm = nn.Sequential(nn.LayerNorm(width))
        self.meaning, self.trust = nn.Linear(width, width), nn.Linear(width, 1)

    def forward(self, encoded: Encoded, images: Tensor, nearby: Tensor, in_order: bool) -> Tensor:
        """Log-probabilities, (N, concepts), for N places in texts about `images`. nearby: (N, NEARBY), latest first."""
        assert encoded.evidence is not None
        words = F.embedding(nearby, F.pad(self.meanings, (0, 0, 0, 1))) * self.meanings.shape[1] ** 0.5
        ordered = torch.cat([words[:, 0], words[:, 1], words[:, 2:].sum(1) / 2], dim=-1)
        bag = words.sum(1) / (nearby < len(self.prior)).sum(1, keepdim=True).clamp(min=1).sqrt()
        context = self.context(torch.cat([ordered * in_order, bag * (not in_order)], dim=-1))
        image = self.image(encoded.whole)[images]
        hidden = self.norm(image + context + self.mix(torch.cat([image + context, image * context], dim=-1)))
        logits = (OUTPUT_SCALE * self.meaning(hidden) @ self.meanings.T).float() + self.prior
        is_repeat = logits.new_zeros(len(nearby), len(self.prior) + 1).scatter_(1, nearby, 1)
        leaning = (1 + self.trust(hidden)) * encoded.evidence[images] - REPEAT_PENALTY * is_repeat
        return (logits + leaning[:, :-1]).log_softmax(-1)


def padded(contexts: Sequence[Sequence[int]], none: int, device: torch.device) -> Tensor:
    """(contexts, NEARBY), filled with `none`."""
    return torch.tensor([[*context, *[none] * NEARBY][:NEARBY] for context in contexts], device=device)


def blend(log_probs: Tensor, concepts: Tensor, predicted: Tensor, own_power: float, predicted_power: float) -> Tensor:
    """Weigh each concept by own ** own_power x predicted ** predicted_power. All concepts together keep their chance.

    log_probs is (N, outputs). concepts (outputs,) gives each output's column of `predicted`, or one past the last.
    """
    own = predicted.new_zeros(len(predicted), predicted.shape[1] + 1).index_add_(1, concepts, log_probs.exp())[:, :-1]
    shift = predicted_power * predicted + (own_power - 1) * own.clamp(min=TINY).log()
    before, after = (part.sum(1, keepdim=True).clamp(min=TINY).log() for part in (own, own * shift.exp()))
    return log_probs + F.pad(shift + before - after, (0, 1))[:, concepts]
