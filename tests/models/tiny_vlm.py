"""Vision-language models of many architectures, with random weights and a tokenizer of single bytes."""

import torch
import transformers as t
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

MARKS = ["<pad>", "<s>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
MARKS += ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "<s>{% for turn in messages %}{{ turn.role[0] }}:{% for part in turn.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION = {**SMALL, "num_hidden_layers": 1, "image_size": 32, "patch_size": 8, "initializer_range": 0.2}
SIZE, SIGLIP = {"height": 32, "width": 32}, "siglip_vision_model"


def _tokenizer():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(MARKS + letters)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(MARKS)
    return t.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end_of_utterance>")


def _chat(mark="<image>"):
    return TEMPLATE.replace("IMAGE", mark)


def _idefics(kind, text, tokenizer):
    config = t.AutoConfig.for_model(
        kind, text_config=text, vision_config=dict(VISION), image_token_id=3, pad_token_id=0
    )
    images = t.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    return config, t.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=_chat())


def _llava(kind, text, tokenizer):
    """As LLaVA-1.5 does, it crops, and its template ends no reply. "window" has a decoder that forgets."""
    text |= {"model_type": "mistral", "sliding_window": 64} if kind == "window" else {}
    config = t.LlavaConfig(text_config=text, vision_config=dict(VISION), image_token_index=3, vision_feature_layer=-1)
    images = t.CLIPImageProcessor(size={"shortest_edge": 40}, crop_size=SIZE)
    template = _chat().replace("<end_of_utterance>\n", " ") if kind == "llava" else _chat()
    return config, t.LlavaProcessor(images, tokenizer, 8, "default", template, num_additional_image_tokens=1)


def _onevision(kind, text, tokenizer):
    tiles = {"image_grid_pinpoints": [[32, 32], [32, 64], [64, 32], [64, 64]]}
    parts = {"text_config": text | {"model_type": "qwen2"}, "vision_config": VISION | {"model_type": SIGLIP}}
    config = t.LlavaOnevisionConfig(**parts, image_token_index=3, video_token_index=9, **tiles)
    images, video = t.LlavaOnevisionImageProcessor(size=SIZE, **tiles), t.LlavaOnevisionVideoProcessor()
    return config, t.LlavaOnevisionProcessor(images, tokenizer, video, 16, "full", _chat(), video_token=MARKS[9])


def _qwen(kind, text, tokenizer):
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
    marks = {"vision_start_token_id": 6, "vision_end_token_id": 7, "image_token_id": 8, "video_token_id": 9}
    vision, template = (
        {"depth": 1, "num_heads": 2, "initializer_range": 0.2},
        _chat("".join(MARKS[i] for i in (6, 8, 7))),
    )
    wide = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
    if kind.startswith("qwen2"):
        vision |= {"embed_dim": 16, "hidden_size": 32} if kind == "qwen2_vl" else wide | {"fullatt_block_indexes": [0]}
        images = t.Qwen2VLImageProcessor(size={"shortest_edge": 56**2, "longest_edge": 84**2})
        processor = t.Qwen2VLProcessor(images, tokenizer, t.Qwen2VLVideoProcessor(), chat_template=template)
    else:
        vision |= wide | {"num_position_embeddings": 16}
        text |= {"head_dim": 8, "rope_parameters": text["rope_parameters"] | {"partial_rotary_factor": 1.0}}
        if kind == "qwen3_vl":
            vision |= {"deepstack_visual_indexes": [0]}
        else:
            text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
            text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_value_heads": 4}
        images = t.Qwen2VLImageProcessor(size={"shortest_edge": 64**2, "longest_edge": 96**2}, patch_size=16)
        processor = t.Qwen3VLProcessor(images, tokenizer, t.Qwen3VLVideoProcessor(), chat_template=template)
    return t.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **marks), processor


def _lfm2(kind, text, tokenizer):
    tokenizer.add_tokens(["<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"], special_tokens=True)
    text |= {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    vision = SMALL | {"model_type": "siglip2_vision_model", "patch_size": 16, "num_patches": 16}
    text["vocab_size"] = len(tokenizer)
    config = t.Lfm2VlConfig(text_config=text, vision_config=vision, image_token_id=3, projector_hidden_size=32)
    images = t.Lfm2VlImageProcessor(min_image_tokens=4, max_image_tokens=16, tile_size=64)
    return config, t.Lfm2VlProcessor(images, tokenizer, chat_template=_chat())


def _gemma(kind, text, tokenizer):
    names = {"boi": 6, "eoi": 7, "image": 8, "audio": 3, "boa": 4, "eoa": 5}
    marks = {f"{name}_token": MARKS[place] for name, place in names.items()}
    ends = {"pad_token": MARKS[0], "eos_token": MARKS[2]}
    tokenizer = t.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer, extra_special_tokens=marks, **ends
    )
    if kind == "gemma3":
        text |= {"head_dim": 8, "query_pre_attn_scalar": 8}
        ids = {"boi_token_index": 6, "eoi_token_index": 7, "image_token_index": 8}
        config = t.Gemma3Config(text_config=text, vision_config=dict(VISION), mm_tokens_per_image=4, **ids)
        return config, t.Gemma3Processor(t.Gemma3ImageProcessor(size=SIZE), tokenizer, _chat(MARKS[6]), 4)
    text |= {"head_dim": 8, "global_head_dim": 8, "hidden_size_per_layer_input": 8, "vocab_size": len(tokenizer) + 1}
    text |= {"vocab_size_per_layer_input": text["vocab_size"]}
    vision = SMALL | {"num_hidden_layers": 1, "num_key_value_heads": 4, "head_dim": 8, "position_embedding_size": 128}
    ids = {f"{name}_token_id": names[name] for name in ("boi", "eoi", "image", "audio")} | {"video_token_id": 9}
    parts = t.Gemma4AudioFeatureExtractor(), t.Gemma4ImageProcessor(max_soft_tokens=70), tokenizer
    processor = t.Gemma4Processor(*parts, t.Gemma4VideoProcessor(), chat_template=_chat(MARKS[8]), image_seq_length=70)
    return t.Gemma4Config(text_config=text, vision_config=vision, **ids), processor


FAST = {"idefics3": _idefics, "smolvlm": _idefics, "llava": _llava, "qwen2_vl": _qwen, "qwen2_5_vl": _qwen}
PLAIN = {"onevision": _onevision, "qwen3_vl": _qwen, "qwen3_5": _qwen, "lfm2_vl": _lfm2, "window": _llava}
PLAIN |= {"gemma3": _gemma, "gemma4": _gemma}


def write_vlm(folder, kind="idefics3", seed=0):
    tokenizer = _tokenizer()
    text = {**SMALL, "num_key_value_heads": 2, "vocab_size": len(tokenizer), "initializer_range": 0.2}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config, processor = (FAST | PLAIN)[kind](kind, text, tokenizer)
    torch.manual_seed(seed)
    model = t.AutoModelForImageTextToText.from_config(config)
    if kind == "gemma3":  # it starts as zeros, which would hide the image
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def settings_for(folder, sites="*"):
    return {f"clients.{sites}.decoder": "vlm", f"clients.{sites}.language_model": str(folder)}
