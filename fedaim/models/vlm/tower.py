"""The frozen vision tower as an extractor: what it caches is the image's tokens as the language model gets them."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Any

from PIL.Image import Image, Resampling, new
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from fedaim.features.backbones.base import Backbone
from fedaim.models.vlm.chat import CAPTION_PROMPT, conversation
from fedaim.models.vlm.source import Vlm

SQUARE = 448  # pixels a side, for models that would give each shape of image another number of tokens


class _Reached(Exception):
    """Ends a forward pass at the language model, with its keyword arguments."""


def _stop(module: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    raise _Reached(keywords)


class Tower(Backbone):
    def __init__(self, vlm: Vlm) -> None:
        super().__init__(vlm.source.key, 0)
        self.vlm, self.source = vlm, vlm.source
        self.key = f"{vlm.source.key}-tokens-{str(vlm.dtype).removeprefix('torch.')}"
        self.batch_size = 16 if self.device.type == "cuda" else 1

    def taking(self, frames: int) -> "Tower":
        tower = copy(self)
        tower.frames = frames
        return tower

    @cached_property
    def model(self) -> Any:
        network = self.vlm.network()
        network.get_decoder().register_forward_pre_hook(_stop, with_kwargs=True)
        return network

    @cached_property
    def squashes(self) -> bool:
        shapes = (64, 64), (900, 300), (300, 900)
        return len({self._processed([[new("RGB", shape)]])["input_ids"].shape[1] for shape in shapes}) > 1

    def inputs(self, rows: Sequence[Sequence[Image]]) -> Any:
        """The processor's output for several conversations, each about its own images."""
        if self.squashes:
            rows = [[image.resize((SQUARE, SQUARE), Resampling.BICUBIC) for image in row] for row in rows]
        return self._processed(rows).to(self.device, self.vlm.dtype)

    def _processed(self, rows: Sequence[Sequence[Image]]) -> Any:
        turns = [conversation(row, CAPTION_PROMPT) for row in rows]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return self.vlm.processor.apply_chat_template(turns, **options)

    def operations(self) -> float:
        """Floating-point operations for one image."""
        with FlopCounterMode(display=False) as counter:
            self.extract([new("RGB", (SQUARE, SQUARE), "white")])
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
