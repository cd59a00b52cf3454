"""Vision models of transformers."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from fedaim.features.backbones.base import Backbone
from fedaim.features.pretrained import Pretrained
from fedaim.machine.terminal import in_batches

PROMPT = "a photo of {}"


class TransformersBackbone(Backbone):
    def __init__(self, source: Pretrained, grid: int) -> None:
        super().__init__(source.key, grid)
        self.source, self.has_text_side = source, "text_config" in source.config

    @cached_property
    def model(self) -> Any:
        return self.source.load_model("AutoModel").to(self.device)

    @cached_property
    def processor(self) -> Any:
        return self.source.load("AutoImageProcessor")

    def features(self, images: Sequence[Image]) -> Tensor:
        # Squash rather than crop: a crop would lose what captions mention.
        size = getattr(self.processor, "crop_size", None) or self.processor.size
        side = size.get("height") or size.get("shortest_edge")
        squashed = [image.resize((side, side), self.processor.resample) for image in images]
        inputs = self.processor(squashed, do_resize=False, do_center_crop=False, return_tensors="pt")
        pixels = inputs["pixel_values"].to(self.device)
        if not self.has_text_side:
            return self.pool(_as_map(self.model(pixel_values=pixels).last_hidden_state))
        tower = self.model.vision_model
        output = tower(pixel_values=pixels)
        if hasattr(self.model, "visual_projection"):  # CLIP's family
            whole = self.model.visual_projection(output.pooler_output)
            patches = self.model.visual_projection(tower.post_layernorm(output.last_hidden_state))
        else:
            whole, patches = output.pooler_output, output.last_hidden_state
        return torch.cat([whole[:, None], self.pool(_as_map(patches))[:, 1:]], dim=1)

    @torch.no_grad()
    def embed_words(self, words: Sequence[str]) -> np.ndarray:
        tokenizer = self.source.load("AutoTokenizer")
        # SigLIP was trained on full-length padding and reads the last position.
        length = self.model.config.text_config.max_position_embeddings
        vectors = []
        for batch in in_batches(words, 4 * self.batch_size, "Embedding concept words"):
            prompts = [PROMPT.format(word) for word in batch]
            ids = tokenizer(prompts, padding="max_length", max_length=length, truncation=True)["input_ids"]
            output = self.model.get_text_features(input_ids=torch.tensor(ids, device=self.device))
            vectors.append(output.pooler_output.cpu())
        return torch.cat(vectors).numpy()


def _as_map(hidden: Tensor) -> Tensor:
    """(B, class and register tokens + side * side, C) > (B, C, side, side)"""
    if hidden.ndim == 4:
        return hidden
    side = math.isqrt(hidden.shape[1])
    return hidden[:, -side * side :].mT.unflatten(2, (side, side))
