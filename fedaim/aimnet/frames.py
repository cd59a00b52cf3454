"""Pools a sample's frames with their positions. It has no weights, so one encoder serves pictures and clips."""

import math

import torch
from torch import Tensor

WAVES = (0, 1, 0, 1, 0, 1, 2, 3)  # for the channels in turn: half periods of a cosine over the sample's length
CHANGE = 2.0  # the weight of a channel's change over time, beside its mean


def pool_frames(frames: Tensor) -> Tensor:
    """(B, T, regions, width) > (B, regions, width): each channel's mean, plus one term of its cosine transform.

    Those terms are zero for one frame or equal frames. The odd ones change sign when a clip is reversed.
    """
    length, width, device = frames.shape[1], frames.shape[-1], frames.device
    waves = torch.tensor(WAVES, device=device)[torch.arange(width, device=device) % len(WAVES)]
    angles = math.pi * (torch.arange(length, device=device)[:, None] + 0.5) / length * waves
    weights = 1 + CHANGE * angles.cos() * ((waves > 0) & (waves < length))
    return (frames * weights[:, None]).mean(1)
