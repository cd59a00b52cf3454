"""Models of open_clip, such as BiomedCLIP, with their text side."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from fedaim.errors import FedaimError
from fedaim.features.backbones.base import WORD_PROMPT, Backbone
from fedaim.features.backbones.open_clip_files import OpenClipFiles


class _Loaded(NamedTuple):
    network: Any
    tokenizer: Callable[[list[str]], Tensor]
    transform: Callable[[Image], Tensor]


class OpenClipBackbone(Backbone):
    has_text_side = True

    def __init__(self, source: OpenClipFiles, grid: int) -> None:
        super().__init__(source.key, grid)
        self.source = source

    @cached_property
    def model(self) -> _Loaded:
        from open_clip import get_model_preprocess_cfg
        from open_clip.transform import PreprocessCfg, image_transform_v2

        network, tokenizer = self.source.build()
        recipe = PreprocessCfg(**get_model_preprocess_cfg(network))
        recipe.resize_mode = "squash"  # a crop would lose what captions mention
        return _Loaded(network.to(self.device), tokenizer, image_transform_v2(recipe, is_train=False))

    def features(self, images: Sequence[Image]) -> Tensor:
        tower = self.model.network.visual
        pixels = torch.stack([self.model.transform(image) for image in images]).to(self.device)
        if (project := _projection_of(tower)) is None:
            raise FedaimError(
                f"features.backbone: '{self.source.name}' has an image tower that fedaim cannot read as a grid. "
                "Choose a ViT, a ResNet or a model of timm, with no attention pooling of open_clip's added to it."
            )
        output = tower.forward_intermediates(pixels, indices=1, normalize_intermediates=True)
        patches = project(output["image_intermediates"][-1].movedim(1, -1)).movedim(-1, 1)
        return torch.cat([output["image_features"][:, None], self.pool(patches)[:, 1:]], dim=1)

    @torch.no_grad()
    def embed_words(self, words: Sequence[str]) -> np.ndarray:
        tokens = self.model.tokenizer([WORD_PROMPT.format(word) for word in words])
        return self.model.network.encode_text(tokens.to(self.device), normalize=False).cpu().numpy()


def _projection_of(tower: Any) -> Callable[[Tensor], Tensor] | None:
    """The layers that follow the pooling. Patches go through them too, to get the whole image's width."""
    kind = type(tower).__name__
    if kind == "VisionTransformer" and tower.attn_pool is None:
        return lambda patches: patches @ tower.proj
    if kind == "ModifiedResNet":
        return lambda patches: tower.attnpool.c_proj(tower.attnpool.v_proj(patches))
    if kind == "TimmModel" and hasattr(tower.trunk, "forward_intermediates") and not hasattr(tower.head, "pool"):
        return lambda patches: tower.head(tower.trunk.get_classifier()(patches))
    return None
