"""An image and all its texts as one sequence: each text is a branch that sees the image and its own earlier tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Trunk:
    """What the processor puts before the text, image tokens included."""

    ids: Tensor  # (P,)
    positions: Tensor  # (axes, P + 1), the last being the text's first. Some models place a token on several axes
    replaces: int  # tokens at the start of `Chat.tokens`
    images: int


class Tree:
    def __init__(self, trunk: Trunk) -> None:
        self.trunk = trunk
        self._places: dict[tuple[int, int], int] = {}  # (parent's place, token) > its place in the sequence

    def __len__(self) -> int:
        return len(self.trunk.ids) + len(self._places)

    def add(self, tokens: Sequence[int]) -> list[int]:
        """Texts that begin alike share those places. Returns the trunk's last place, then each token's."""
        path = [len(self.trunk.ids) - 1]
        for token in tokens:
            path.append(self._places.setdefault((path[-1], token), len(self)))
        return path

    def laid_out(self, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """Ids (length,), positions (axes, length), and which places each sees. Padding sees only itself."""
        start, trunk = len(self.trunk.ids), self.trunk
        ids, depths, sees = np.zeros(length, np.int64), np.zeros(length, np.int64), np.eye(length, dtype=bool)
        ids[:start], ids[len(self) :], depths[start - 1] = trunk.ids.numpy(), int(trunk.ids[0]), -1
        sees[:start, :start] = np.tri(start, dtype=bool)
        for (parent, token), place in self._places.items():
            ids[place], depths[place] = token, depths[parent] + 1
            sees[place] |= sees[parent]
        positions = torch.cat([trunk.positions[:, :-1], trunk.positions[:, -1:] + torch.from_numpy(depths[start:])], 1)
        return torch.from_numpy(ids), positions, torch.from_numpy(sees)


@dataclass
class Forest:
    ids: Tensor  # (B, L)
    positions: Tensor  # (axes, B, L)
    sees: Tensor  # (B, L, all places so far)
    is_trunk: Tensor | None = None  # (B, L)

    @classmethod
    def of(cls, trees: Sequence[Tree], device: torch.device) -> "Forest":
        length = max(map(len, trees))
        ids, positions, sees = zip(*(tree.laid_out(length) for tree in trees), strict=True)
        is_trunk = torch.arange(length) < torch.tensor([[len(tree.trunk.ids)] for tree in trees])
        return cls(*(t.to(device) for t in (torch.stack(ids), torch.stack(positions, 1), torch.stack(sees), is_trunk)))


def hidden_states(network: Any, forest: Forest, image_tokens: Tensor | None = None, past: Any = None) -> Tensor:
    """(B, L, width). `image_tokens` are those of all the trees, one after another."""
    embedded = network.get_input_embeddings()(forest.ids)
    if image_tokens is not None and forest.is_trunk is not None:
        is_image = forest.is_trunk & (forest.ids == network.config.image_token_id)
        embedded = embedded.masked_scatter(is_image[..., None], image_tokens.to(embedded.dtype))
    hidden = embedded.new_zeros(forest.sees.shape).masked_fill_(~forest.sees, torch.finfo(embedded.dtype).min)
    decoder = network.get_decoder()
    keyword = "cache" if "cache" in signature(decoder.forward).parameters else "past_key_values"  # by release
    return decoder(
        inputs_embeds=embedded,
        attention_mask=hidden[:, None],
        position_ids=forest.positions.squeeze(0),
        use_cache=past is not None,
        **{keyword: past},
    ).last_hidden_state
