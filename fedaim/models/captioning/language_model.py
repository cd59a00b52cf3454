"""The transformer captioner, started from a GPT-2 language model.

It keeps the site's vocabulary of whole words. Most are one GPT-2 token, and scoring 2,000 words costs far less
than scoring 50,000 tokens.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedaim.aimnet.blocks import zeroed
from fedaim.aimnet.shared import SharedEncoder
from fedaim.data.words import GLUE
from fedaim.errors import FedaimError
from fedaim.features.pretrained import Pretrained
from fedaim.models.captioning.transformer import TransformerCaptioner, TransformerDecoder
from fedaim.models.encoded import Encoded
from fedaim.models.spec import LanguageModelSize, ModelSpec
from fedaim.models.vocabulary import END, SPECIALS, START

PRETRAINED_RATE = 0.05  # of the learning rate, for weights that came from the language model
# Our name for each part of a GPT-2 block.
_PARTS = {
    "ln_1": "own.0",
    "attn.c_attn": "own.1",
    "attn.c_proj": "own_out",
    "ln_2": "ffn.0",
    "mlp.c_fc": "ffn.1",
    "mlp.c_proj": "ffn.3",
}


def size_of(source: Pretrained) -> LanguageModelSize:
    config = source.config
    is_plain = config.get("activation_function", "gelu_new") == "gelu_new" and not config.get("n_inner")
    if config.get("model_type") != "gpt2" or not is_plain or config.get("scale_attn_by_inverse_layer_idx"):
        raise FedaimError(
            f"language_model: '{source.name}' is not built like GPT-2. Name one that is, such as distilbert/distilgpt2."
        )
    return LanguageModelSize(width=config["n_embd"], heads=config["n_head"], layers=config["n_layer"])


class LanguageModelCaptioner(TransformerCaptioner):
    def __init__(self, spec: ModelSpec, shared: SharedEncoder) -> None:
        assert spec.language_model
        width = spec.language_model.width
        super().__init__(spec, shared, TransformerDecoder(spec.settings, spec.language_model), width)
        self.tokens = nn.Embedding(len(self.vocabulary), width)

    def read(self, ids: Tensor, encoded: Encoded) -> Tensor:
        return self.tokens(ids)

    def output_vectors(self, encoded: Encoded) -> Tensor:
        # GPT-2's vectors share a large part, which adds the same to every logit and would cost bf16 its precision.
        return self.tokens.weight - self.tokens.weight.mean(0)

    def row_names(self) -> dict[str, Sequence[str]]:
        return super().row_names() | {"tokens.weight": self.vocabulary.words}

    def rate_of(self, parameter: str) -> float:
        is_new = ".image_" in parameter or not parameter.startswith(("decoder.", "tokens."))
        # Adam moves every input of a layer as far, so a wider layer needs a lower rate.
        return min(1, self.spec.settings.width / self.tokens.embedding_dim) if is_new else PRETRAINED_RATE

    @torch.no_grad()
    def start_from_language_model(self, source: Pretrained) -> None:
        """Attention to the image starts at zero, so the captioner starts as the language model."""
        gpt, tokenizer = source.load_model("AutoModel"), source.load("AutoTokenizer")
        for layer, block in zip(self.decoder.layers, gpt.h, strict=True):
            zeroed(layer.image_out)
            for theirs, ours in _PARTS.items():
                _copy(block.get_submodule(theirs), layer.get_submodule(ours))
        _copy(gpt.ln_f, self.decoder.output)
        positions = gpt.wpe.weight[: len(self.decoder.positions)]
        self.decoder.positions[: len(positions)] = positions
        words = self.vocabulary.words[len(SPECIALS) :]
        spelled = [word.removeprefix(GLUE) if word.startswith(GLUE) else f" {word}" for word in words]
        self.tokens.weight[: len(SPECIALS)] = gpt.wte.weight.mean(0)
        for row, pieces in enumerate(tokenizer(spelled, add_special_tokens=False)["input_ids"], len(SPECIALS)):
            self.tokens.weight[row] = gpt.wte.weight[pieces].mean(0)
        self.tokens.weight[START] = gpt.wte.weight[tokenizer.eos_token_id]
        self.tokens.weight[END] = gpt.wte.weight[tokenizer(".", add_special_tokens=False)["input_ids"][0]]
        self.word_bias.zero_()


def _copy(source: Any, target: nn.Module) -> None:
    """GPT-2 stores its matrices transposed."""
    target.load_state_dict({"weight": source.weight.t(), "bias": source.bias})
