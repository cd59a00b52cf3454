"""A pretrained vision-language model, tuned by LoRA and joined to aimNet."""
