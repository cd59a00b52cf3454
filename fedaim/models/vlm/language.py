"""The frozen language model, driven through trees of texts."""

from functools import cache, cached_property
from inspect import signature
from typing import Any

import torch
from PIL.Image import linear_gradient
from torch import Tensor

from fedaim.models.vlm.chat import CAPTION_PROMPT, Chat, common_start
from fedaim.models.vlm.source import Vlm
from fedaim.models.vlm.tower import Tower
from fedaim.models.vlm.trees import Forest, Tree, Trunk

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # of the logits' spread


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


class Language:
    """What all sites on one model have in common. It learns the model's layout by watching its own forward pass."""

    def __init__(self, vlm: Vlm) -> None:
        self.vlm, self.tower = vlm, Tower(vlm)
        self._trunks: dict[int, Trunk] = {}

    @cached_property
    def chat(self) -> Chat:
        stated = self.vlm.network().generation_config.eos_token_id
        ends = [*(stated if isinstance(stated, list) else [stated]), self.vlm.processor.tokenizer.eos_token_id]
        return Chat(self.vlm, sorted({end for end in ends if end is not None}))

    @cached_property
    def token_shape(self) -> tuple[int, int]:
        """How many tokens an image has, and their width."""
        count = int((self.trunk(1).ids == self.vlm.config.image_token_id).sum())
        return count, self.vlm.network().get_input_embeddings().weight.shape[1]

    def trunk(self, images: int) -> Trunk:
        if images not in self._trunks:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.vlm.device.type, enabled=False):
                self._trunks[images] = self._watch(images)
        return self._trunks[images]

    def _watch(self, images: int) -> Trunk:
        """Raises unless a tree gives the logits that the model itself gives."""
        network, given = self.vlm.network(), {}
        inputs = self.tower.inputs([[linear_gradient("L").convert("RGB")] * images])
        with network.get_decoder().register_forward_pre_hook(lambda *call: given.update(call[2]), with_kwargs=True):
            expected = network(**inputs, use_cache=False).logits[0].float()
        ids, bare = inputs["input_ids"][0].cpu(), self.chat.tokens(CAPTION_PROMPT, images=images)
        is_image = ids == self.vlm.config.image_token_id
        text = min(common_start(ids.tolist()[::-1], bare[::-1]), int(is_image.flip(0).int().argmax()))
        if given.get("inputs_embeds") is None or CAPTION_PROMPT not in self.chat.text(bare[len(bare) - text :]):
            raise self.vlm.refusal("does not read an image as tokens before its text")
        positions = torch.arange(len(ids)) if given.get("position_ids") is None else given["position_ids"].cpu()
        start = len(ids) - text
        trunk = Trunk(ids[:start], positions.reshape(-1, len(ids))[:, : start + 1].long(), len(bare) - text, images)
        tree = Tree(trunk)
        tree.add(bare[trunk.replaces :])
        hidden = hidden_states(network, Forest.of([tree], self.vlm.device), given["inputs_embeds"][0, is_image])
        error = (network.get_output_embeddings()(hidden[0]).float() - expected)[start:].std()
        if not error <= TOLERANCE[self.vlm.dtype] * expected[start:].std():
            raise self.vlm.refusal("uses its image in more ways than as tokens in a causal language model")
        return trunk


language_of = cache(Language)
