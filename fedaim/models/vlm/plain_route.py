"""The plain path: the model's own processor, forward pass and `generate`, with one sequence for each text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from typing import Any

import torch
from PIL.Image import linear_gradient
from torch import Tensor
from torch.nn import functional as F

from fedaim.errors import FedaimError
from fedaim.machine.memory import out_of_memory
from fedaim.models.vlm.chat import CAPTION_PROMPT, Chat
from fedaim.models.vlm.framing import Framing
from fedaim.models.vlm.route import Asked, Exchange, Route, Shown
from fedaim.models.vlm.search import Reply
from fedaim.models.vlm.tower import Pixels

LOOKING_AHEAD = 0.02  # of the logits' spread. Less is rounding: a mixture of experts batches the tokens that it routes


class PlainRoute(Route):
    name, shares_image = "plain", False

    def __init__(self, framing: Framing, chat: Chat) -> None:
        self.vlm, self.framing, self.chat = framing.vlm, framing, chat
        self.extractor, self.cached_shape = Pixels(framing), (framing.side, 3 * framing.side)

    def check(self) -> None:
        """Raises unless the model runs, takes the bridge's correction and reads a reply only up to each token."""
        network, frames = self.vlm.network(), self.extractor.features([linear_gradient("L").convert("RGB")])
        shown, (one, other) = Shown(frames, torch.zeros(1, 1, device=self.vlm.device)), map(self.chat.plain, "ab")
        try:
            first, second = (self._logits(network, shown, CAPTION_PROMPT, [*one, x[0], 0]) for x in (one, other))
        except Exception as error:  # each architecture raises its own kinds
            if isinstance(error, FedaimError) or out_of_memory(error):
                raise
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise self.vlm.refusal(f"fails in transformers on one image and a short text ({cause})") from error
        if not (first - second)[:-1].std() <= LOOKING_AHEAD * first.std():
            raise self.vlm.refusal("does not write a reply from left to right")

    def token_losses(self, network: Any, shown: Sequence[Shown], taught: Sequence[Sequence[Exchange]]) -> Tensor:
        losses = []
        for images, exchanges in zip(shown, taught, strict=True):
            for prompt, text in exchanges:
                reply = self.chat.exchange(prompt, text, len(images.frames))[1]
                logits = self._logits(network, images, prompt, reply)
                losses.append(F.cross_entropy(logits, torch.tensor(reply, device=logits.device), reduction="none"))
        return torch.cat(losses)

    def _logits(self, network: Any, shown: Shown, prompt: str, reply: Sequence[int]) -> Tensor:
        """(tokens of the reply, V)"""
        inputs = self._inputs(shown, prompt)
        given = inputs["input_ids"]
        # Masks and token types go on as they are at the prompt's last token, which is text.
        places = torch.arange(given.shape[1] + len(reply) - 1, device=given.device).clamp(max=given.shape[1] - 1)
        inputs |= {name: one[:, places] for name, one in inputs.items() if getattr(one, "shape", None) == given.shape}
        inputs["input_ids"] = torch.cat([given, given.new_tensor([reply[:-1]])], dim=1)
        if "logits_to_keep" in signature(network.forward).parameters:
            inputs["logits_to_keep"] = len(reply)
        with self._correcting(network, shown, inputs["input_ids"]):
            return network(**inputs, use_cache=False).logits[0, -len(reply) :].float()

    def replies(self, network: Any, shown: Sequence[Shown], asked: Sequence[Sequence[Asked]]) -> list[list[Reply]]:
        return [self._generate(network, images, one) for images, row in zip(shown, asked, strict=True) for one in row]

    def _generate(self, network: Any, shown: Shown, asked: Asked) -> list[Reply]:
        inputs, beams = self._inputs(shown, asked.prompt), asked.beams
        network.generation_config = self.chat.generation_config(beams.width, beams.length_penalty, asked.longest)
        options = {"num_return_sequences": beams.wanted, "output_scores": True, "return_dict_in_generate": True}
        with self._correcting(network, shown, inputs["input_ids"]):
            output = network.generate(**inputs, **options)
        if beams.width > 1:
            scores = output.sequences_scores
        else:
            scores = network.compute_transition_scores(output.sequences, output.scores, normalize_logits=True).sum(1)
        written = output.sequences[:, inputs["input_ids"].shape[1] :].tolist()
        return [(score, self.chat.before_end(tokens)) for score, tokens in zip(scores.tolist(), written, strict=True)]

    def _inputs(self, shown: Shown, prompt: str) -> dict[str, Any]:
        return dict(self.framing.inputs([Pixels.pictures(shown.frames)], self.chat.as_text(prompt)))

    @contextmanager
    def _correcting(self, network: Any, shown: Shown, ids: Tensor) -> Iterator[None]:
        """The bridge's correction joins the image tokens of `ids` on their way into the language model."""
        if shown.correction is None:
            yield
            return
        is_image, each = ids[0] == self.vlm.config.image_token_id, shown.correction.repeat(len(shown.frames), 1)
        # Some models give an image fewer tokens when it comes with others.
        correction = each if len(each) == is_image.sum() else each.mean(0, keepdim=True)

        def add(module: Any, arguments: Any, keywords: dict[str, Any]) -> None:
            hook.remove()  # later calls hold only the tokens that are being written
            if (embedded := keywords.get("inputs_embeds")) is None or embedded.shape[1] != len(is_image):
                raise self.vlm.refusal("does not read an image as tokens before its text")
            keywords["inputs_embeds"] = corrected = embedded.clone()
            corrected[:, is_image] += correction.to(embedded.dtype)

        with network.get_decoder().register_forward_pre_hook(add, with_kwargs=True) as hook:
            yield
