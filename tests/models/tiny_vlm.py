"""Vision-language models of three architectures, with random weights and a tokenizer of single bytes."""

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


def _tokenizer():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(MARKS + letters)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(MARKS)
    return t.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end_of_utterance>")


def write_vlm(folder, kind="idefics3", seed=0):
    tokenizer, template = _tokenizer(), TEMPLATE.replace("IMAGE", "<image>")
    text = {**SMALL, "num_key_value_heads": 2, "vocab_size": len(tokenizer), "initializer_range": 0.2}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if kind == "idefics3":
        config = t.Idefics3Config(text_config=text, vision_config=VISION, image_token_id=3, pad_token_id=0)
        images = t.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        processor = t.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    elif kind == "llava":
        config = t.LlavaConfig(text_config=text, vision_config=VISION, image_token_index=3, vision_feature_layer=-1)
        images = t.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
        processor = t.LlavaProcessor(images, tokenizer, 8, "default", template, num_additional_image_tokens=1)
    else:
        rotary = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        marks = {"vision_start_token_id": 6, "vision_end_token_id": 7, "image_token_id": 8, "video_token_id": 9}
        vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "initializer_range": 0.2}
        config = t.Qwen2VLConfig(text_config={**text, "rope_parameters": rotary}, vision_config=vision, **marks)
        images = t.Qwen2VLImageProcessor(size={"shortest_edge": 56**2, "longest_edge": 84**2})
        template = TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
        processor = t.Qwen2VLProcessor(images, tokenizer, t.Qwen2VLVideoProcessor(), chat_template=template)
    torch.manual_seed(seed)
    t.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def settings_for(folder, sites="*"):
    return {f"clients.{sites}.decoder": "vlm", f"clients.{sites}.language_model": str(folder)}
