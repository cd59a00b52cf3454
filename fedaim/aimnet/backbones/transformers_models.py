"""Vision models of transformers, by hub name or local folder."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from fedaim.aimnet.backbones.base import Backbone, content_id
from fedaim.errors import FedaimError
from fedaim.terminal import in_batches

PROMPT = "a photo of {}"


class TransformersBackbone(Backbone):
    def __init__(self, name: str, grid: int) -> None:
        self.name, self.revision = name, None
        with self._loading():
            if Path(name).is_absolute():
                config = Path(name) / "config.json"
                parts = (*Path(name).glob("*.safetensors"), *Path(name).glob("*.json"))
                weights_id = f"local-{content_id(parts)}"
            else:
                config = _hub_config(name)
                self.revision = config.parent.name
                weights_id = f"{name.replace('/', '--')}-{self.revision[:12]}"
            self.has_text_side = "text_config" in json.loads(config.read_bytes())
        super().__init__(weights_id, grid)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise FedaimError(
                f"features.backbone: '{self.name}' could not be loaded ({str(error).splitlines()[0]}). Check "
                "the name and the network, or name a folder that holds the model as safetensors."
            ) from None

    def _pretrained(self, kind: str, **options: Any) -> Any:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        with self._loading():
            return getattr(transformers, kind).from_pretrained(
                self.name, revision=self.revision or "main", trust_remote_code=False, **options
            )

    @cached_property
    def model(self) -> Any:
        return self._pretrained("AutoModel", use_safetensors=True, dtype=torch.float32).eval().to(self.device)

    @cached_property
    def processor(self) -> Any:
        return self._pretrained("AutoImageProcessor")

    def features(self, images: Sequence[Image]) -> Tensor:
        # Squash rather than crop: a crop would lose what captions mention.
        size = getattr(self.processor, "crop_size", None) or self.processor.size
        side = size.get("height") or size.get("shortest_edge")
        squashed = [image.resize((side, side), self.processor.resample) for image in images]
        inputs = self.processor(squashed, do_resize=False, do_center_crop=False, return_tensors="pt")
        pixels = inputs["pixel_values"].to(self.device)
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

    @torch.no_grad()
    def embed_words(self, words: Sequence[str]) -> np.ndarray:
        tokenizer = self._pretrained("AutoTokenizer")
        # SigLIP was trained on full-length padding and reads the last position.
        length = self.model.config.text_config.max_position_embeddings
        vectors = []
        for batch in in_batches(words, 4 * self.batch_size, "Embedding concept words"):
            prompts = [PROMPT.format(word) for word in batch]
            ids = tokenizer(prompts, padding="max_length", max_length=length, truncation=True)["input_ids"]
            output = self.model.get_text_features(input_ids=torch.tensor(ids, device=self.device))
            vectors.append(output.pooler_output.cpu())
        return torch.cat(vectors).numpy()


def _hub_config(name: str) -> Path:
    """The copy on this machine if there is one: a model keeps the revision that it was first used at."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, "config.json")
    return Path(cached if isinstance(cached, str) else hf_hub_download(name, "config.json"))


def _as_map(hidden: Tensor) -> Tensor:
    """(B, class and register tokens + side * side, C) > (B, C, side, side)"""
    if hidden.ndim == 4:
        return hidden
    side = math.isqrt(hidden.shape[1])
    return hidden[:, -side * side :].mT.unflatten(2, (side, side))
