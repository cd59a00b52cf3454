"""What is cached of an image for the model: its tokens as the language model gets them, or else its pixels."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from PIL.Image import Image, fromarray, new
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from fedaim.features.backbones.base import Backbone
from fedaim.models.vlm.framing import Framing


class _Reached(Exception):
    """Ends a forward pass at the language model, with its keyword arguments."""


def _stop(module: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    raise _Reached(keywords)


class OwnExtractor(Backbone):
    squashes = True

    def __init__(self, framing: Framing, key: str) -> None:
        super().__init__(key, 0)
        self.framing, self.vlm, self.source, self.key = framing, framing.vlm, framing.vlm.source, key

    def taking(self, frames: int) -> Self:
        extractor = copy(self)
        extractor.frames = frames
        return extractor


class Tower(OwnExtractor):
    """The frozen vision tower."""

    def __init__(self, framing: Framing) -> None:
        whole = "-whole" * framing.crops  # earlier releases cached the tokens of the centre
        super().__init__(framing, f"{framing.vlm.source.key}-tokens-{str(framing.vlm.dtype).split('.')[1]}{whole}")
        self.batch_size, self.squashes = 16 if self.device.type == "cuda" else 1, framing.needs_square

    @cached_property
    def model(self) -> Any:
        network = self.vlm.network()
        network.get_decoder().register_forward_pre_hook(_stop, with_kwargs=True)
        return network

    def inputs(self, rows: Sequence[Sequence[Image]]) -> Any:
        return self.framing.inputs([list(map(self.framing.squashed, row)) for row in rows] if self.squashes else rows)

    def operations(self) -> float:
        """Floating-point operations for one image."""
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            self.features([new("RGB", (self.framing.side,) * 2, "white")])
        return counter.get_total_flops()

    def features(self, images: Sequence[Image]) -> Tensor:
        """(B, image tokens, the language model's width)"""
        inputs = self.inputs([[image] for image in images])
        try:
            self.model(**inputs, use_cache=False)
        except _Reached as reached:
            embedded = reached.args[0]["inputs_embeds"]
            return embedded[inputs["input_ids"] == self.vlm.config.image_token_id].unflatten(0, (len(images), -1))
        raise self.vlm.refusal("never calls its language model")


class Pixels(OwnExtractor):
    """The squashed picture itself. The cache's float16 holds each byte exactly."""

    def __init__(self, framing: Framing) -> None:
        super().__init__(framing, f"pictures-{framing.side}")

    def features(self, images: Sequence[Image]) -> Tensor:
        """(B, side, side * 3)"""
        return torch.from_numpy(np.stack([np.asarray(self.framing.squashed(image)) for image in images])).flatten(2)

    @staticmethod
    def pictures(frames: Tensor) -> list[Image]:
        return [fromarray(frame) for frame in frames.unflatten(2, (-1, 3)).to("cpu", torch.uint8).numpy()]
