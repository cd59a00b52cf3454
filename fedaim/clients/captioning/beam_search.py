"""Beam search over a whole batch of images at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedaim.clients.vocabulary import END, PAD, START

State = tuple[Tensor, ...]  # each with a row for every image and beam; empty before the first word
# (last words (B, beams), state) > (log-probabilities (B, beams, V), state with B x beams rows)
Step = Callable[[Tensor, State], tuple[Tensor, State]]
LENGTH_PENALTY = 0.5  # captions are ranked by log-probability / length ** this


def beam_search(step: Step, images: int, beams: int, max_length: int, device: torch.device) -> Tensor:
    """(images, <= max_length) ids. A finished caption keeps its place in the beam, padded."""
    words = torch.full((images, beams, 1), START, device=device)
    scores = torch.full((images, beams), -torch.inf, device=device)
    scores[:, 0] = 0  # all beams start alike, so only one may branch
    rows = torch.arange(images, device=device)[:, None]
    state: State = ()
    for _ in range(max_length):
        last = words[..., -1]
        finished = (last == END) | (last == PAD)
        if (finished | scores.isinf()).all():
            break
        log_probs, state = step(last, state)
        log_probs = log_probs.masked_fill(finished[..., None], -torch.inf)
        log_probs[..., PAD] = torch.where(finished, 0, -torch.inf)
        scores, best = (scores[..., None] + log_probs).flatten(1).topk(beams)
        parent, word = best // log_probs.shape[-1], best % log_probs.shape[-1]
        words = torch.cat([words[rows, parent], word[..., None]], dim=-1)
        state = tuple(part[(rows * beams + parent).flatten()] for part in state)
    lengths = (words[..., 1:] != PAD).sum(-1).clamp(min=1)
    return words[rows[:, 0], (scores / lengths**LENGTH_PENALTY).argmax(1), 1:]
