"""Texts as a model's own chat template and tokenizer give them, and answers as a site would write them."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from PIL.Image import Image

from fedaim.eval.vqa import exact_form
from fedaim.models.vlm.source import Vlm

CAPTION_PROMPT = "Describe this image briefly."
QUESTION_PROMPT = "{}\nGive a very brief answer."
_BREAK = "\u200b"  # a space of no width


def conversation(images: Sequence[Image | None], prompt: str, reply: str | None = None) -> list[dict[str, Any]]:
    shown = [{"type": "image"} | ({} if image is None else {"image": image}) for image in images]
    turns = [{"role": "user", "content": [*shown, {"type": "text", "text": prompt}]}]
    return turns if reply is None else [*turns, {"role": "assistant", "content": [{"type": "text", "text": reply}]}]


class Chat:
    def __init__(self, vlm: Vlm, ends: Sequence[int]) -> None:
        """`ends` are the tokens that end a reply. The first is taught where the template has none."""
        self._processor, self._tokenizer, self.ends = vlm.processor, vlm.processor.tokenizer, list(ends)
        marks = [mark for mark in self._tokenizer.get_added_vocab() if len(mark.strip()) > 1]
        self._marks = re.compile("|".join(map(re.escape, marks)) or "$^")

    def as_text(self, text: str) -> str:
        """A site's text that spells one of the model's own marks, such as <image>, stays text."""
        return self._marks.sub(lambda found: found[0][0] + _BREAK + found[0][1:], text)

    def tokens(self, prompt: str, reply: str | None = None, images: int = 1) -> list[int]:
        """Each image stands in it as its bare mark."""
        turns = conversation([None] * images, self.as_text(prompt), reply and self.as_text(reply))
        text = self._processor.apply_chat_template(turns, add_generation_prompt=reply is None, tokenize=False)
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]

    def plain(self, text: str) -> list[int]:
        """Outside any conversation."""
        return self._tokenizer(self.as_text(text), add_special_tokens=False)["input_ids"]

    def exchange(self, prompt: str, reply: str, images: int = 1) -> tuple[list[int], list[int]]:
        """The tokens that the model is given, and those that it should write, up to the one that ends a reply."""
        given, whole = self.tokens(prompt, None, images), self.tokens(prompt, reply, images)
        # Some templates open a reply that is asked for otherwise than one that is past.
        written = whole[len(given) :] if whole[: len(given)] == given else self.plain(reply)
        said = self.before_end(written)
        if len(said) < len(written):
            return given, written[: len(said) + 1]
        while said and not self._tokenizer.decode(said[-1:]).strip():
            said.pop()
        return given, [*said, self.ends[0]]

    def before_end(self, tokens: Sequence[int]) -> list[int]:
        return list(takewhile(lambda token: token not in self.ends, tokens))

    def generation_config(self, beams: int, length_penalty: float, longest: int) -> Any:
        """With none of the sampling or penalties that the model may have come with."""
        from transformers import GenerationConfig

        searching = {"num_beams": beams, "length_penalty": length_penalty} if beams > 1 else {}
        padding = self.ends[0] if self._tokenizer.pad_token_id is None else self._tokenizer.pad_token_id
        return GenerationConfig(eos_token_id=self.ends, pad_token_id=padding, max_new_tokens=longest, **searching)

    def text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=True).replace(_BREAK, "").strip()


def common_start(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))


def prompt_for(question: str) -> str:
    return QUESTION_PROMPT.format(question) if question else CAPTION_PROMPT


def as_sentence(answer: str) -> str:
    """Such models write "Yes." Teaching them to write "yes" would spend a small site's steps on style."""
    return answer[:1].upper() + answer[1:] + "." * (not answer.endswith("."))


class Spellings:
    def __init__(self, answers: Sequence[str]) -> None:
        """`answers` are a site's own, the commonest first."""
        self._known = {exact_form(answer): answer for answer in reversed(answers)}

    def of(self, reply: str) -> str:
        """As the site writes that answer. A new one loses its capital and its full stop."""
        bare = reply.removesuffix(".").strip()
        return self._known.get(exact_form(bare)) or (bare if bare[1:2].isupper() else bare[:1].lower() + bare[1:])
