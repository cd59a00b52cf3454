"""Writes a tuned model as a folder that transformers runs without fedaim or PEFT."""

from pathlib import Path
from typing import Any

from torch import nn

from fedaim.models.vlm.adapter import add_adapter, merged
from fedaim.models.vlm.chat import CAPTION_PROMPT, QUESTION_PROMPT
from fedaim.models.vlm.language import Language
from fedaim.models.vlm.search import Beams
from fedaim.models.vlm.source import KIND


def write_plain(language: Language, adapter: nn.Module, folder: Path, beams: Beams, longest: int) -> dict[str, Any]:
    """In float32: bf16 would round away much of the adapter's small changes. Returns how to prompt it."""
    network = language.vlm.source.load_model(KIND)
    add_adapter(network, len(adapter.get_parameter("0.A.weight"))).load_state_dict(adapter.state_dict())
    network = merged(network)
    network.generation_config = language.chat.generation_config(beams.width, beams.length_penalty, longest)
    network.save_pretrained(folder)
    language.vlm.processor.save_pretrained(folder)
    prompts = {"captioning": CAPTION_PROMPT, "vqa": QUESTION_PROMPT.format("What is shown?")}
    return {"prompts": prompts, "square": language.framing.side if language.route.extractor.squashes else None}
