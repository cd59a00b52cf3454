"""Beam search over a whole batch of images at once."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from fedaim.models.vocabulary import END, PAD, START

State = tuple[Tensor, ...]  # each with a row for every image and beam; empty before the first word
# (last words (B, beams), state, is it the first word) > (log-probabilities (B, beams, V), the next state)
Step = Callable[[Tensor, State, bool], tuple[Tensor, State]]
LENGTH_PENALTY = 0.5  # captions are ranked by log-probability / length ** this
FINISHED_SHARE = 0.15  # of the images in the search, from which dropping them is worth the copies


def beam_search(
    step_for: Callable[[Tensor], Step],
    images: Tensor,
    beams: int,
    max_length: int,
    longest_repeat: int | None = None,
    per_word: bool = False,
) -> Tensor:
    """(images, beams, <= 1 + max_length) ids from START on, best first, padded.

    `images` is 0, 1, 2 and so on. Finished images leave the search, and `step_for` is asked for a step for the rest.
    With `per_word`, captions compete by their mean log-probability, so that a short one has no advantage.
    """
    captions, step = images.new_full((len(images), beams, 1 + max_length), PAD), step_for(images)
    words = images.new_full((len(images), 1, 1), START)  # one beam, until the first word branches it
    scores = torch.zeros(len(images), 1, device=images.device)
    state: State = ()
    for length in range(1, max_length + 1):
        log_probs, state = step(words[..., -1], state, length == 1)
        if longest_repeat is not None and length > longest_repeat + 1:
            log_probs = _without_loops(words, log_probs, longest_repeat)
        words, scores, parents = _extend(words, scores, log_probs, beams, per_word)
        is_done = (_has_ended(words) | scores.isinf()).all(1) | (length == max_length)
        if int(is_done.sum()) >= FINISHED_SHARE * len(images):
            best_first = _ranked(words[is_done], scores[is_done], 1 if per_word else LENGTH_PENALTY)
            captions[images[is_done], : words.shape[1], : 1 + length] = best_first
            images, words, scores, parents = (part[~is_done] for part in (images, words, scores, parents))
            if not len(images):
                break
            step = step_for(images)
        state = tuple(part.index_select(0, parents.flatten()) for part in state)
    return captions[..., : 1 + length]


def _has_ended(words: Tensor) -> Tensor:
    return (words[..., -1] == END) | (words[..., -1] == PAD)


def _without_loops(words: Tensor, log_probs: Tensor, longest: int) -> Tensor:
    """Where a beam's last `longest` words have come before, the word that followed them then is barred."""
    runs = words.unfold(-1, longest + 1, 1)  # (B, beams, places, longest + 1)
    has_come = (runs[..., :-1] == words[..., None, -longest:]).all(-1)
    return log_probs.scatter(-1, runs[..., -1].where(has_come, START), -torch.inf)


def _extend(words: Tensor, scores: Tensor, log_probs: Tensor, beams: int, per_word: bool) -> tuple[Tensor, ...]:
    """The best captions one word longer, their scores, and their rows in the state. One that has ended stays."""
    ended, rows = _has_ended(words)[..., None], torch.arange(len(words), device=words.device)[:, None]
    # Only a beam's own best words can be among the image's best.
    gains, choices = log_probs.topk(min(beams, log_probs.shape[-1]))
    staying = F.pad(gains.new_zeros(1), (0, gains.shape[-1] - 1), value=-torch.inf)
    totals = scores[..., None] + torch.where(ended, staying, gains)
    lengths = (words[..., 1:] != PAD).sum(-1, keepdim=True) + ~ended if per_word else 1
    best = (totals / lengths).flatten(1).topk(min(beams, totals[0].numel())).indices
    scores = totals.flatten(1).gather(1, best)
    parents, chosen = best // gains.shape[-1], choices.masked_fill(ended, PAD).flatten(1).gather(1, best)
    return torch.cat([words[rows, parents], chosen[..., None]], dim=-1), scores, rows * words.shape[1] + parents


def _ranked(words: Tensor, scores: Tensor, penalty: float) -> Tensor:
    lengths = (words[..., 1:] != PAD).sum(-1).clamp(min=1)
    order = (scores / lengths**penalty).argsort(dim=1, descending=True, stable=True)
    return words.take_along_dim(order[..., None], dim=1)
