"""Lets another model sway a decoder, as far as validation bears it out."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn import functional as F

PREDICTOR_WEIGHTS = (0.0, 0.25, 0.5, 0.75)  # a site picks one on its validation split
_TINY = 1e-30


def choose_weight(weight: Tensor, choices: Sequence[float], validate: Callable[[], float]) -> float:
    """Leaves the best choice in `weight`. On a tie the first wins."""

    def score_with(choice: float) -> float:
        weight.fill_(choice)
        return validate()

    weight.fill_(chosen := max(choices, key=score_with))
    return chosen


def blend(log_probs: Tensor, concepts: Tensor, predicted: Tensor, own_power: float, predicted_power: float) -> Tensor:
    """Weigh each concept by own ** own_power x predicted ** predicted_power. All concepts together keep their chance.

    log_probs is (N, outputs) and predicted (N, concepts). concepts (outputs,) gives each output's column of
    `predicted`, or one past the last for an output that is no concept.
    """
    own = predicted.new_zeros(len(predicted), predicted.shape[1] + 1).index_add_(1, concepts, log_probs.exp())[:, :-1]
    shift = predicted_power * predicted + (own_power - 1) * own.clamp(min=_TINY).log()
    before, after = (part.sum(1, keepdim=True).clamp(min=_TINY).log() for part in (own, own * shift.exp()))
    return log_probs + F.pad(shift + before - after, (0, 1))[:, concepts]
