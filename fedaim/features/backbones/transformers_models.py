"""Vision models of transformers."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from fedaim.errors import FedaimError
from fedaim.features.backbones.base import WORD_PROMPT, Backbone
from fedaim.features.pretrained import Pretrained
from fedaim.machine.devices import has_int8
from fedaim.machine.int8 import NARROWEST, round_to_int8

# By `model_type`. Others order their output, or read text, in ways of their own, and would be misread in silence.
WITH_TEXT_SIDE = ("chinese_clip", "clip", "metaclip_2", "siglip")
VISION_ONLY = tuple(
    """aimv2_vision_model beit bit clip_vision_model convnext convnextv2 data2vec-vision deit dinov2
    dinov2_with_registers dinov3_convnext dinov3_vit efficientnet focalnet hiera ijepa levit mobilenet_v1 mobilenet_v2
    mobilevit mobilevitv2 poolformer pvt regnet resnet segformer siglip_vision_model swiftformer swin swinv2
    timm_wrapper vit vit_mae vit_msn""".split()
)
_ONCE_MISREAD = ("chinese_clip", "vit_mae")  # what release 0.1 cached for these must not be used


class TransformersBackbone(Backbone):
    def __init__(self, source: Pretrained, grid: int) -> None:
        # timm's own config.json has no model_type.
        self.kind = source.config.get("model_type", "timm_wrapper" if "pretrained_cfg" in source.config else None)
        if self.kind not in WITH_TEXT_SIDE + VISION_ONLY:
            raise FedaimError(
                f"features.backbone: '{source.name}' has the architecture {self.kind}, which fedaim cannot read. "
                f"Choose one of: detr, {', '.join(sorted(WITH_TEXT_SIDE + VISION_ONLY))}."
            )
        super().__init__(f"{source.key}-v2" if self.kind in _ONCE_MISREAD else source.key, grid)
        self.source, self.has_text_side = source, self.kind in WITH_TEXT_SIDE
        # No other architecture's scores have been measured in integers.
        is_measured = self.kind == "siglip" and source.config["vision_config"].get("hidden_size", 768) >= NARROWEST
        self.in_int8 = is_measured and has_int8(self.device)

    @cached_property
    def model(self) -> Any:
        options = {"mask_ratio": 0.0} if self.kind == "vit_mae" else {}
        model = self.source.load_model("AutoModel", **options).to(self.device)
        if self.in_int8:
            round_to_int8(model.vision_model.encoder)
        return model

    @cached_property
    def processor(self) -> Any:
        return self.source.load("AutoImageProcessor")

    @cached_property
    def tokenizer(self) -> Any:
        return self.source.load("AutoTokenizer")

    def features(self, images: Sequence[Image]) -> Tensor:
        pixels = self._pixels(images).to(self.device)
        if self.kind == "vit_mae":  # it sorts the patches by `noise`, which is random unless given
            in_order = torch.arange(self.model.embeddings.patch_embeddings.num_patches, device=self.device)
            output = self.model(pixel_values=pixels, noise=in_order.float().expand(len(pixels), -1))
            return self.pool(_as_map(output.last_hidden_state))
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

    def _pixels(self, images: Sequence[Image]) -> Tensor:
        """Squashed rather than cropped: a crop would lose what captions mention."""
        if self.kind == "timm_wrapper":
            from timm.data import resolve_data_config

            recipe = resolve_data_config(pretrained_cfg=self.source.config["pretrained_cfg"])
            side = recipe["input_size"][-1]
            squashed = np.stack([np.asarray(image.resize((side, side), Resampling.BICUBIC)) for image in images])
            return ((torch.from_numpy(squashed) / 255 - Tensor(recipe["mean"])) / Tensor(recipe["std"])).movedim(-1, 1)
        size = getattr(self.processor, "crop_size", None) or self.processor.size
        side = size.get("height") or size.get("shortest_edge")
        resized = [image.resize((side, side), self.processor.resample) for image in images]
        return self.processor(resized, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"]

    @torch.no_grad()
    def embed_words(self, words: Sequence[str]) -> np.ndarray:
        # SigLIP was trained on full-length padding and reads the last position. CLIP never looks past a text's end.
        padding = True if self.kind in ("chinese_clip", "clip") else "max_length"
        length = self.model.config.text_config.max_position_embeddings
        prompts = [WORD_PROMPT.format(word) for word in words]
        given = self.tokenizer(prompts, padding=padding, max_length=length, truncation=True)
        # BERT reads in both directions, so it must be told what is padding.
        names = ["input_ids", "attention_mask"] if self.kind == "chinese_clip" else ["input_ids"]
        inputs = {name: torch.tensor(given[name], device=self.device) for name in names}
        return self.model.get_text_features(**inputs).pooler_output.cpu().numpy()


def _as_map(hidden: Tensor) -> Tensor:
    """(B, class and register tokens + side * side, C) > (B, C, side, side)"""
    if hidden.ndim == 4:  # the image is square; some of timm's models put the channels last
        return hidden if hidden.shape[2] == hidden.shape[3] else hidden.movedim(-1, 1)
    side = math.isqrt(hidden.shape[1])
    return hidden[:, -side * side :].mT.unflatten(2, (side, side))
