"""The fast path: an image's tokens come from the cache, and all its texts branch from them in one sequence."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import linear_gradient
from torch import Tensor
from torch.nn import functional as F

from fedaim.errors import FedaimError
from fedaim.models.vlm.chat import CAPTION_PROMPT, Chat, common_start
from fedaim.models.vlm.framing import Framing
from fedaim.models.vlm.route import Asked, Exchange, Route, Shown
from fedaim.models.vlm.search import Prompt, Reply, search
from fedaim.models.vlm.tower import Tower
from fedaim.models.vlm.trees import Forest, Tree, Trunk, hidden_states

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # of the logits' spread
PROMPTS_PER_TREE = 16
TOKENS_AT_ONCE = 4_096  # of the trees that are searched together, with a guess at their replies


class Disagrees(FedaimError):
    """A tree does not give what the model itself gives."""


class FastRoute(Route):
    name, shares_image = "fast", True
    extractor: Tower

    def __init__(self, framing: Framing, chat: Chat) -> None:
        """Raises `Disagrees`. It learns the model's layout by watching the model's own forward pass."""
        self.vlm, self.chat, self.extractor = framing.vlm, chat, Tower(framing)
        self._trunks = {1: self._watch(1)}
        self.cached_shape = self._places(self._trunks[1]), self.vlm.width

    def token_losses(self, network: Any, shown: Sequence[Shown], taught: Sequence[Sequence[Exchange]]) -> Tensor:
        trees, wanted = [Tree(self._trunk(len(images.frames))) for images in shown], []
        for row, (tree, exchanges) in enumerate(zip(trees, taught, strict=True)):
            for prompt, reply in (self.chat.exchange(*texts, tree.trunk.images) for texts in exchanges):
                path = tree.add([*prompt, *reply[:-1]][tree.trunk.replaces :])
                wanted += [(row, place, token) for place, token in zip(path[-len(reply) :], reply, strict=True)]
        hidden = hidden_states(network, Forest.of(trees, self.vlm.device), _tokens(shown))
        rows, places, targets = torch.tensor(wanted, device=self.vlm.device).T
        logits = network.get_output_embeddings()(hidden[rows, places])
        return F.cross_entropy(logits.float(), targets, reduction="none")

    def replies(self, network: Any, shown: Sequence[Shown], asked: Sequence[Sequence[Asked]]) -> list[list[Reply]]:
        step, every = PROMPTS_PER_TREE, list[Prompt]()
        rows = [(shown[i], row[n : n + step]) for i, row in enumerate(asked) for n in range(0, len(row), step)]
        while rows:
            seen, trees, prompts = list[Shown](), list[Tree](), list[Prompt]()
            while rows and sum(map(len, trees)) + sum(p.longest * p.beams.width // 2 for p in prompts) < TOKENS_AT_ONCE:
                images, row = rows.pop(0)
                seen.append(images)
                trees.append(Tree(self._trunk(len(images.frames))))
                prompts += [self._branch(one, trees) for one in row]
            search(network, trees, _tokens(seen), prompts, self.chat.ends)
            every += prompts
        return [prompt.finished[: prompt.beams.wanted] for prompt in every]

    def _branch(self, asked: Asked, trees: Sequence[Tree]) -> Prompt:
        """On the last tree."""
        trunk = trees[-1].trunk
        given = self.chat.tokens(asked.prompt, images=trunk.images)
        return Prompt(len(trees) - 1, trees[-1].add(given[trunk.replaces :])[-1], asked.longest, asked.beams)

    def _trunk(self, images: int) -> Trunk:
        if images not in self._trunks:
            if self._places(trunk := self._watch(images)) != images * self.cached_shape[0]:
                raise self.vlm.refusal("gives an image another number of tokens when it comes with others")
            self._trunks[images] = trunk
        return self._trunks[images]

    def _places(self, trunk: Trunk) -> int:
        return int((trunk.ids == self.vlm.config.image_token_id).sum())

    def _watch(self, images: int) -> Trunk:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.vlm.device.type, enabled=False):
            network, given = self.vlm.network(), {}
            inputs = self.extractor.inputs([[linear_gradient("L").convert("RGB")] * images])
            with network.get_decoder().register_forward_pre_hook(lambda *call: given.update(call[2]), with_kwargs=True):
                expected = network(**inputs, use_cache=False).logits[0].float()
            ids, bare = inputs["input_ids"][0].cpu(), self.chat.tokens(CAPTION_PROMPT, images=images)
            is_image = ids == self.vlm.config.image_token_id
            text = min(common_start(ids.tolist()[::-1], bare[::-1]), int(is_image.flip(0).int().argmax()))
            if given.get("inputs_embeds") is None or CAPTION_PROMPT not in self.chat.text(bare[len(bare) - text :]):
                raise self.vlm.refusal("does not read an image as tokens before its text", Disagrees)
            positions = torch.arange(len(ids)) if given.get("position_ids") is None else given["position_ids"].cpu()
            start = len(ids) - text
            trunk = Trunk(ids[:start], positions.reshape(-1, len(ids))[:, : start + 1].long(), len(bare) - text, images)
            tree = Tree(trunk)
            tree.add(bare[trunk.replaces :])
            hidden = hidden_states(network, Forest.of([tree], self.vlm.device), given["inputs_embeds"][0, is_image])
            error = (network.get_output_embeddings()(hidden[0]).float() - expected)[start:].std()
        if not error <= TOLERANCE[self.vlm.dtype] * expected[start:].std():
            raise self.vlm.refusal("uses its image in more ways than as tokens in a causal language model", Disagrees)
        return trunk


def _tokens(shown: Sequence[Shown]) -> Tensor:
    """(all their images, tokens, width)"""
    return torch.cat([one.frames.float() + (0 if one.correction is None else one.correction) for one in shown])
