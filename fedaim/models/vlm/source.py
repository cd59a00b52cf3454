"""Opens a vision-language model, or says why it cannot be used. A process holds its weights once."""

import copy
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from itertools import chain
from typing import Any

import torch
from torch import nn

from fedaim.errors import FedaimError
from fedaim.features.pretrained import Pretrained
from fedaim.machine.devices import frozen_dtype, pick_device
from fedaim.machine.memory import capacity
from fedaim.models.vlm import attention

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
KIND = "AutoModelForImageTextToText"
ROOM_TO_TRAIN = 1.5  # times the size of the weights
# The model's type and its language model's. The tests show for each that the fast path agrees with the plain one.
FAST = {
    ("idefics3", "llama"),
    ("llava", "llama"),
    ("qwen2_5_vl", "qwen2_5_vl_text"),
    ("qwen2_vl", "qwen2_vl_text"),
    ("smolvlm", "llama"),
}
_opened: dict[tuple[object, ...], "Vlm"] = {}


@dataclass(frozen=True)
class Sizes:
    """Numbers of weights."""

    language: int  # without the table of tokens
    total: int


class Vlm:
    def __init__(self, source: Pretrained, device: torch.device, dtype: torch.dtype) -> None:
        self.source, self.device, self.dtype = source, device, dtype
        self.config = self._checked_config()
        needed, there = ROOM_TO_TRAIN * self.sizes.total * dtype.itemsize, capacity(device)
        if needed > there:
            raise self.refusal(
                f"has {self.sizes.total / 1e9:.1f} billion weights and needs about {needed / 1e9:.0f} GB to train. "
                f"This {'GPU' if device.type == 'cuda' else 'machine'} has {there / 1e9:.0f} GB"
            )

    def refusal(self, reason: str, kind: type[FedaimError] = FedaimError) -> FedaimError:
        return kind(f"language_model: '{self.source.name}' {reason}. Name another, such as {DEFAULT_MODEL}.")

    def _checked_config(self) -> Any:
        from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
        from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

        kind = self.source.config.get("model_type")
        if kind not in CONFIG_MAPPING_NAMES and "auto_map" in self.source.config:
            raise self.refusal("needs code of its own, which fedaim never runs")
        if kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            raise self.refusal(f"has the architecture {kind}, which is no vision-language model of transformers")
        config = self.source.load("AutoConfig")
        if config.is_encoder_decoder or getattr(config, "image_token_id", None) is None:
            raise self.refusal("does not read an image as tokens before its text")
        return config

    @property
    def may_go_fast(self) -> bool:
        """A tree has no window, and a token's rotation in it must not depend on the sequence's length."""
        text = self.config.get_text_config()
        rotation = (getattr(text, "rope_parameters", None) or {}).get("rope_type")
        is_usual = not getattr(text, "sliding_window", None) and rotation not in ("dynamic", "longrope")
        return is_usual and (self.config.model_type, text.model_type) in FAST

    @cached_property
    def width(self) -> int:
        return self._network.get_input_embeddings().weight.shape[1]

    @cached_property
    def sizes(self) -> Sizes:
        import transformers

        with torch.device("meta"):
            outline = getattr(transformers, KIND).from_config(copy.deepcopy(self.config))
        parts = outline, outline.get_decoder(), outline.get_input_embeddings()
        total, decoder, table = (sum(weight.numel() for weight in part.parameters()) for part in parts)
        return Sizes(decoder - table, total)

    @cached_property
    def processor(self) -> Any:
        """Where it could show an image as many tiles, it shows one."""
        processor = self.source.load("AutoProcessor")
        images = getattr(processor, "image_processor", None)
        if images is None or not processor.chat_template:
            raise self.refusal("has no chat template for images")
        if getattr(images, "do_image_splitting", False):
            images.do_image_splitting = False
            images.size = getattr(images, "max_image_size", images.size)
        if getattr(images, "do_center_crop", False):  # so that the crop takes nothing from a square
            side = images.crop_size["height"]
            images.size = type(images.size)(**{name: side for name, value in dict(images.size).items() if value})
        return processor

    @cached_property
    def _network(self) -> Any:
        is_quicker = self.device.type == "cpu" and self.may_go_fast
        options = {"attn_implementation": attention.register()} if is_quicker else {}
        return self.source.load_model(KIND, dtype=self.dtype, **options).requires_grad_(False).to(self.device)

    def network(self) -> Any:
        """Modules of the caller's own, which it may change, around the one copy of the weights."""
        whole: nn.Module = self._network
        return copy.deepcopy(whole, {id(tensor): tensor for tensor in chain(whole.parameters(), whole.buffers())})


def source_of(name: str | None) -> Pretrained:
    return Pretrained(name or DEFAULT_MODEL, "language_model")


def open_vlm(name: str | None) -> Vlm:
    """The weights load on first use."""
    if not find_spec("peft"):
        raise FedaimError("decoder \"vlm\" needs an extra: pip install 'fedaim[vlm]'")
    source, device = source_of(name), pick_device()
    key = source.folder, source.key, device, frozen_dtype(device)
    if key not in _opened:
        _opened[key] = Vlm(source, *key[2:])
    return _opened[key]
