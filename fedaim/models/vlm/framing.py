"""How an image is given to the model's processor, so that it is shown whole and always takes as many tokens."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from PIL.Image import Image, Resampling, new

from fedaim.models.vlm.chat import CAPTION_PROMPT, conversation
from fedaim.models.vlm.source import Vlm

SQUARE = 448  # pixels a side, for models that have no size of their own


class Framing:
    def __init__(self, vlm: Vlm) -> None:
        self.vlm = vlm

    @cached_property
    def crops(self) -> bool:
        return bool(getattr(self.vlm.processor.image_processor, "do_center_crop", False))

    @cached_property
    def side(self) -> int:
        """Of the square to which images are squashed, where they are."""
        images = self.vlm.processor.image_processor
        size = dict((images.crop_size if self.crops else getattr(images, "size", None)) or {})
        tile = dict(getattr(images, "max_image_size", None) or {})
        return size.get("height") or tile.get("longest_edge") or SQUARE

    @cached_property
    def needs_square(self) -> bool:
        shapes = (64, 64), (900, 300), (300, 900)
        return self.crops or len({self.inputs([[new("RGB", shape)]])["input_ids"].shape[1] for shape in shapes}) > 1

    def squashed(self, image: Image) -> Image:
        return image.resize((self.side, self.side), Resampling.BICUBIC)

    def inputs(self, rows: Sequence[Sequence[Image]], prompt: str = CAPTION_PROMPT) -> Any:
        """The processor's output for several conversations, each about its own images."""
        turns = [conversation(row, prompt) for row in rows]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return self.vlm.processor.apply_chat_template(turns, **options).to(self.vlm.device, self.vlm.dtype)
