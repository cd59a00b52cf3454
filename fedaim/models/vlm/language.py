"""What all sites on one model have in common: its chat, its way with images and the path that runs it."""

from contextlib import suppress
from functools import cache, cached_property

import torch
from PIL.Image import new

from fedaim.machine.terminal import log
from fedaim.models.vlm.chat import CAPTION_PROMPT, Chat
from fedaim.models.vlm.fast_route import Disagrees, FastRoute
from fedaim.models.vlm.framing import Framing
from fedaim.models.vlm.plain_route import PlainRoute
from fedaim.models.vlm.route import Route
from fedaim.models.vlm.source import Vlm


class Language:
    def __init__(self, vlm: Vlm) -> None:
        self.vlm, self.framing = vlm, Framing(vlm)
        self._is_announced = False

    @cached_property
    def chat(self) -> Chat:
        stated = self.vlm.network().generation_config.eos_token_id
        ends = [self.vlm.processor.tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
        if not (ends := [end for end in dict.fromkeys(ends) if end is not None]):
            raise self.vlm.refusal("has no token that ends a reply")
        return Chat(self.vlm, ends)

    @cached_property
    def route(self) -> Route:
        if self.vlm.may_go_fast:
            with suppress(Disagrees):  # as another release of transformers, or an odd chat template, may cause
                return FastRoute(self.framing, self.chat)
        plain = PlainRoute(self.framing, self.chat)
        with torch.no_grad():
            plain.check()
        return plain

    def announce(self) -> None:
        route = self.route
        if not self._is_announced:
            how = "one sequence for each image" if route.shares_image else "one sequence for each text, which is slower"
            log.info("%s takes the %s path: %s.", self.vlm.source.name, route.name, how)
        self._is_announced = True

    @cached_property
    def _one_image(self) -> list[int]:
        return self.framing.inputs([[new("RGB", (self.framing.side,) * 2)]])["input_ids"][0].tolist()

    @property
    def image_tokens(self) -> int:
        return self._one_image.count(self.vlm.config.image_token_id)

    @cached_property
    def image_length(self) -> int:
        """What an image adds to `Chat.tokens`, with the marks around it."""
        return len(self._one_image) - len(self.chat.tokens(CAPTION_PROMPT))


language_of = cache(Language)
