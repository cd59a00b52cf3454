"""Mamba-ND's ablation on generated clips: how the third axis is scanned, at about equal numbers of weights."""

import argparse
from pathlib import Path
from statistics import fmean

import fedaim
from fedaim.aimnet import MambaND
from fedaim.data.demo import CLIP_PLAN, data_lines, write_clips

WIDTH = 48
# The layer, the order and the number of blocks.
VARIANTS = {
    "pooling": None,
    "1-D": ("standard", "W+", 6),
    "bidirectional": ("bidirectional", "W+", 5),
    "ND-SSM": ("nd-ssm", "W+", 3),
    "multi-head": ("multi-head", "W+", 3),
    "alternating": ("standard", "W+W-H+H-T+T-", 6),
}
SMALL = {"model.width": WIDTH, "model.ffn": WIDTH, "features.frames": 4, "training.validate_every": 20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    write_clips(options.out, 100, seed="ablation")
    file = options.out / "federation.toml"
    file.write_text(f'{CLIP_PLAN}\n[[clients]]\nname = "site"\ntask = "vqa"\n{data_lines("vqa")}')
    for name, variant in VARIANTS.items():
        settings, size = {"model.encoder": "none"}, 0
        if variant:
            layer, order, depth = variant
            settings = {"model.encoder_layer": layer, "model.encoder_order": order, "model.encoder_depth": depth}
            size = sum(p.numel() for p in MambaND(WIDTH, depth, dimensions=3, order=order, layer=layer).parameters())
        runs = (
            fedaim.run(file, options.out / f"{name}-{seed}", overrides={**SMALL, **settings, "seed": seed})
            for seed in range(options.seeds)
        )
        scores = [run["site"]["accuracy"] for run in runs]
        print(
            f"{name:14} {size:7,} weights  {fmean(scores):.1f}  ({', '.join(f'{s:.1f}' for s in scores)})", flush=True
        )


if __name__ == "__main__":
    main()
