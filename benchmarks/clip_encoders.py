"""Mamba-ND's ablation on real clips, at about equal numbers of weights.

python -m benchmarks.clip_encoders scores benchmarks/lips.toml CAPTIONS.csv OUT [--seeds 0 1 2]
python -m benchmarks.clip_encoders lengths
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median, stdev

import torch
from scipy.stats import t
from torch import Tensor, nn

import fedaim
from benchmarks.measuring import in_fresh_process, reset_peak, resident_mb
from fedaim.aimnet.motion import MotionEncoder, token_width
from fedaim.models.motion.family import CELL_WIDTH, MotionFamily
from fedaim.models.motion.model import MotionModel, MotionSpec
from fedaim.settings import catalog
from fedaim.settings.model import ModelSettings

# The layer, the order and the number of blocks.
SCANS = {
    "alternating": ("standard", "W+W-H+H-T+T-", 6),
    "1-D": ("standard", "W+", 6),
    "bidirectional": ("bidirectional", "W+", 5),
    "multi-head": ("multi-head", "W+", 3),
    "ND-SSM": ("nd-ssm", "W+", 3),
}
NAMES = ("none", "attention", *SCANS)


class Attention(nn.Module):
    """Three pre-norm transformer layers over all of a clip's tokens, with sines and cosines for time."""

    def __init__(self, width: int) -> None:
        super().__init__()
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(width, 3, 2 * width, **options) for _ in range(3)))
        self.time_scale = nn.Parameter(torch.full([1], 0.1))

    def forward(self, tokens: Tensor) -> Tensor:
        angles = torch.arange(tokens.shape[1])[:, None] * torch.logspace(0, -2, tokens.shape[-1] // 2)
        times = torch.cat([angles.sin(), angles.cos()], dim=1)[:, None, None]
        return self.layers((tokens + self.time_scale * times).flatten(1, 3)).view_as(tokens)


class AttentionFamily(MotionFamily):
    def assemble(self, spec: MotionSpec) -> MotionModel:
        model = MotionModel(spec)
        model.motion.encoder = Attention(token_width(spec.settings))
        return model


def settings_of(name: str) -> dict[str, object]:
    keys = ("encoder_layer", "encoder_order", "encoder_depth")
    return {"encoder": "mamba-nd", **dict(zip(keys, SCANS[name], strict=True))} if name in SCANS else {}


def encoder_of(name: str) -> MotionEncoder:
    whole = MotionEncoder(settings := ModelSettings.model_validate(settings_of(name)), CELL_WIDTH, 6)
    if name == "attention":
        whole.encoder = Attention(token_width(settings))
    return whole


def interval(values: list[float]) -> str:
    """Student's, over seeds."""
    half = t.ppf(0.975, len(values) - 1) * stdev(values) / len(values) ** 0.5 if len(values) > 1 else float("nan")
    return f"{fmean(values):.1f} ({fmean(values) - half:.1f} to {fmean(values) + half:.1f})"


def scores(options: argparse.Namespace) -> None:
    catalog.register(replace(catalog.DECODERS["motion"], name="attention", family=f"{__spec__.name}:AttentionFamily"))
    errors: dict[str, list[float]] = {name: [] for name in options.only}
    for seed in options.seeds:
        for name, found in errors.items():
            client = {"task": "captioning", "annotations": str(options.captions.resolve())}
            client["decoder"] = "attention" if name == "attention" else "motion"
            overrides = {f"clients.*.{key}": value for key, value in client.items()}
            overrides |= {f"model.{key}": value for key, value in settings_of(name).items()}
            overrides |= {"seed": seed, "meteor": False, "training.validate_every": 20}
            sites = fedaim.run(options.file, options.out / f"{name}-{seed}", overrides=overrides)
            found.append(fmean(site["WER"] for site in sites.values()))
    for name, found in errors.items():
        weights = sum(weight.numel() for weight in encoder_of(name).encoder.parameters())
        print(f"{name:14} {weights:7,} weights, WER {interval(found)}; by seed", *(f"{one:.1f}" for one in found))


def step_cost(name: str, frames: int) -> tuple[float, float]:
    """Of eight clips through the whole shared encoder and back: seconds, and megabytes above the inputs."""
    encoder, seconds = encoder_of(name), []
    encoder(torch.randn(1, 4, 36, CELL_WIDTH)).sum().backward()
    clips = torch.randn(8, frames, 36, CELL_WIDTH)
    reset_peak()
    before = resident_mb()
    for _ in range(3):
        started = time.process_time()
        encoder(clips).sum().backward()
        seconds.append(time.process_time() - started)
    return median(seconds), resident_mb(peak=True) - before


def lengths(_: argparse.Namespace) -> None:
    for frames in (75, 250, 750):
        for name in ("alternating", "attention"):
            seconds, megabytes = in_fresh_process("benchmarks.clip_encoders", "step_cost", name, frames)
            print(f"{frames} frames, {name}: {seconds:.2f} CPU-seconds, {megabytes:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("lengths").set_defaults(run=lengths)
    command = commands.add_parser("scores")
    for name in ("file", "captions", "out"):
        command.add_argument(name, type=Path)
    command.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    command.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    command.set_defaults(run=scores)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
