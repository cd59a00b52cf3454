"""Light augmentation: a clip starts a little earlier or later, and lies up to one pixel aside."""

import math

import torch
from torch import Tensor

TIME_SHARE = 0.04  # of the clip's length


def jittered(frames: Tensor) -> Tensor:
    """(T, cells, pixels), as the pixel backbone lays them out. What moves in at an edge repeats that edge."""
    length, cells, pixels = frames.shape
    grid, patch = math.isqrt(cells), math.isqrt(pixels // 3)
    places = torch.arange(cells * pixels).view(grid, grid, patch, patch, 3)
    picture = places.transpose(1, 2).reshape(grid * patch, grid * patch, 3)
    moved = picture[_shifted(grid * patch, 1)][:, _shifted(grid * patch, 1)]
    sources = moved.view(grid, patch, grid, patch, 3).transpose(1, 2).reshape(1, -1).to(frames.device)
    timed = frames.flatten(1).index_select(0, _shifted(length, int(TIME_SHARE * length)).to(frames.device))
    return timed.gather(1, sources.expand(length, -1)).view_as(frames)


def _shifted(size: int, most: int) -> Tensor:
    return (torch.arange(size) + torch.randint(-most, most + 1, ())).clamp(0, size - 1)
