"""Small models with random weights, saved as open_clip publishes its own."""

import json

import torch
import transformers
from safetensors.torch import save_file

from tests.models.test_backbones import TOWER, save_tokenizer

TEXT = {"context_length": 12, "width": 8, "heads": 2, "layers": 1}
_TIMM_VIT = {"img_size": 48, "patch_size": 8, "embed_dim": 24, "depth": 1}
_TIMM = {"image_size": 48, "timm_model_name": "vit_tiny_patch16_224", "timm_model_kwargs": _TIMM_VIT}
TOWERS = {
    "vit": {"image_size": 48, "layers": 1, "width": 24, "head_width": 12, "patch_size": 8},
    "resnet": {"image_size": 64, "layers": [1, 1, 1, 1], "width": 4, "head_width": 32},
    "timm-and-bert": _TIMM | {"timm_pool": "", "timm_proj": "linear"},  # as BiomedCLIP
    "timm-with-its-own-head": _TIMM | {"timm_pool": "token", "timm_proj": None},  # as EVA
    "timm-with-no-projection": _TIMM | {"timm_pool": "map", "timm_proj": "none"},  # as SigLIP
    "convnext": {"image_size": 64, "timm_model_name": "convnext_atto", "timm_pool": "", "timm_proj": "mlp"},
}


def write_open_clip(folder, kind="vit", bert=None):
    """`bert` is the folder for a text side of transformers, which the model then names."""
    import open_clip

    text = TEXT
    if bert:
        transformers.BertConfig(**TOWER, vocab_size=32).save_pretrained(bert)
        save_tokenizer(bert)
        text = {"context_length": 12, "hf_model_name": str(bert), "hf_tokenizer_name": str(bert)}
        text |= {"hf_proj_type": "mlp", "hf_pooler_type": "cls_last_hidden_state_pooler"}
    model = {"embed_dim": 24 if "no-projection" in kind else 16, "vision_cfg": TOWERS[kind], "text_cfg": text}
    config = {"model_cfg": model, "preprocess_cfg": {"mean": [0.3, 0.5, 0.7], "std": [0.2, 0.4, 0.3]}}
    folder.mkdir(parents=True)
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    weights = open_clip.create_model(f"local-dir:{folder}", pretrained_text=False).state_dict()
    save_file({name: weight.contiguous() for name, weight in weights.items()}, folder / "open_clip_model.safetensors")
    return folder
