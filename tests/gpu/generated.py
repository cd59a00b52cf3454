"""The benchmarks' input, made with no network: the demo's scenes, and SigLIP with random weights."""

import sys
from pathlib import Path

import transformers

from fedaim.data.demo import write_demo

if __name__ == "__main__":
    folder, is_tiny = Path(sys.argv[1]), "--tiny" in sys.argv
    file = write_demo(folder, {"site": "captioning"}, scene_count=30 if is_tiny else 256)
    file.write_text(file.read_text().replace('"ftl"', '"hfl"'))
    small = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1}
    config = transformers.SiglipConfig(text_config=small, vision_config=small if is_tiny else {})
    transformers.SiglipModel(config).save_pretrained(folder / "siglip")
    transformers.SiglipImageProcessor().save_pretrained(folder / "siglip")
