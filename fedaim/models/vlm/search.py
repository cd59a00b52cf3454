"""Beam search for all of an image's prompts at once. Each beam is one more branch on the image's keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedaim.models.vlm.trees import Forest, Tree, hidden_states

Reply = tuple[float, list[int]]  # its score and its tokens, without the one that ends it


class Beams(NamedTuple):
    width: int
    wanted: int = 1  # the search goes on while a live beam beats the last of so many finished replies
    length_penalty: float = 0.0  # finished replies are scored by log-probability / length ** this


@dataclass
class Prompt:
    tree: int
    place: int  # of its last token
    longest: int  # tokens of a reply
    beams: Beams
    live: list[Reply] = field(default_factory=lambda: [(0.0, [])])
    finished: list[Reply] = field(default_factory=list)

    def advance(self, log_probs: Tensor, ends: Sequence[int]) -> list[int]:
        """log_probs is (live beams, V). Returns the beam that each new one goes on from."""
        (width, wanted, penalty), length = self.beams, len(self.live[0][1]) + 1
        totals = log_probs + log_probs.new_tensor([score for score, _ in self.live])[:, None]
        scores, choices = totals.flatten().topk(min(totals.numel(), (1 + len(ends)) * width))
        before, self.live, parents = self.live, [], []
        for rank, (score, choice) in enumerate(zip(scores.tolist(), choices.tolist(), strict=True)):
            parent, token = divmod(choice, totals.shape[1])
            tokens = before[parent][1] + [token] * (token not in ends)
            if token in ends or length >= self.longest:
                self.finished += [(score / length**penalty, tokens)] * (rank < width)
            elif len(self.live) < width:
                self.live.append((score, tokens))
                parents.append(parent)
        self.finished.sort(key=lambda reply: -reply[0])
        # It stops where transformers' `generate` does, so that an exported model says the same.
        bar = self.finished[wanted - 1][0] if len(self.finished) >= wanted else -torch.inf
        if self.live and self.live[0][0] / length**penalty <= bar:
            self.live = []
        return parents[: len(self.live)]


def search(
    network: Any,
    trees: Sequence[Tree],
    image_tokens: Tensor,
    prompts: Sequence[Prompt],
    ends: Sequence[int],
) -> None:
    """Fills each prompt's `finished`. The prompts come in the order of their trees."""
    from transformers import DynamicCache

    device, past = image_tokens.device, DynamicCache()
    forest, active = Forest.of(trees, device), list(prompts)
    hidden = hidden_states(network, forest, image_tokens, past)
    # For each live beam: its row and column in the latest forest.
    rows, columns = torch.tensor([(prompt.tree, prompt.place) for prompt in active], device=device).T
    while True:
        log_probs = network.get_output_embeddings()(hidden[rows, columns]).float().log_softmax(-1).cpu()
        sources, first = [], 0
        for prompt in active:
            count = len(prompt.live)
            sources += [first + parent for parent in prompt.advance(log_probs[first : first + count], ends)]
            first += count
        if not (active := [prompt for prompt in active if prompt.live]):
            return
        rows, columns = rows[sources], columns[sources]
        kept, new_rows, counts = rows.unique(return_inverse=True, return_counts=True)
        new_columns = torch.arange(len(rows), device=device) - (counts.cumsum(0) - counts)[new_rows]
        if len(kept) < len(forest.ids):
            past.batch_select_indices(kept)
        tokens = torch.tensor([reply[-1] for prompt in active for _, reply in prompt.live], device=device)
        forest = _next_step(forest, tokens, (rows, columns), (new_rows, new_columns))
        hidden, rows, columns = hidden_states(network, forest, None, past), new_rows, new_columns


def _next_step(forest: Forest, tokens: Tensor, parents: tuple[Tensor, Tensor], places: tuple[Tensor, Tensor]) -> Forest:
    batch, width = (int(index.max()) + 1 for index in places)
    ids, positions = tokens.new_zeros(batch, width), tokens.new_zeros(len(forest.positions), batch, width)
    earlier = forest.sees.new_zeros(batch, width, forest.sees.shape[-1])
    ids[places], earlier[places] = tokens, forest.sees[parents]
    positions[:, *places] = forest.positions[:, *parents] + 1
    itself = torch.eye(width, dtype=torch.bool, device=ids.device).expand(batch, -1, -1)
    return Forest(ids, positions, torch.cat([earlier, itself], dim=-1))
