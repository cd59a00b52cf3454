"""A picture of where a model looked."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedaim.features.frames import middle_frame
from fedaim.features.regions import BOX
from fedaim.models.spec import ModelSpec
from fedaim.settings.model import REGION_GRID, REGIONS

DARKEST = 0.3  # the brightness of a part that counted for nothing


@torch.no_grad()
def support(features: Tensor, spec: ModelSpec, loss: Callable[[Tensor], Tensor]) -> np.ndarray:
    """For each of an image's 36 parts, how much `loss` rises once that part looks like the average one.

    A decoder's own attention weights would not do: aimNet has mixed the parts by then.
    """
    band = torch.arange(spec.shape.grid) * REGION_GRID // spec.shape.grid
    part_of_cell = (band[:, None] * REGION_GRID + band).flatten()
    vector = slice(None if spec.labels is None else BOX.start)
    losses = []
    for part in range(-1, REGIONS):  # the first hides nothing
        hidden = features.clone()
        hidden[..., 1:, :][..., part_of_cell == part, vector] = features[..., 1:, vector].mean(-2, keepdim=True)
        losses.append(float(loss(hidden[None])))
    return (np.array(losses[1:], np.float32) - np.float32(losses[0])).clip(min=0)


def spotlight(picture: Image.Image, features: Tensor, spec: ModelSpec, loss: Callable[[Tensor], Tensor]) -> Image.Image:
    """The picture, darkened wherever it gave no support to what was said."""
    weights = support(features, spec, loss)
    weights /= max(weights.max(), 1e-30)
    if spec.labels is None:
        grid = Image.fromarray(weights.reshape(REGION_GRID, -1))
        light = np.asarray(grid.resize(picture.size, Image.Resampling.BICUBIC))
    else:
        light = np.zeros(picture.size[::-1], np.float32)
        boxes = (
            (middle_frame(features[None])[0, 1:, BOX].float().cpu().numpy() * np.tile(picture.size, 2))
            .round()
            .astype(int)
        )
        for weight, (left, top, right, bottom) in zip(weights, boxes, strict=True):
            light[top:bottom, left:right] = np.maximum(light[top:bottom, left:right], weight)
    mask = Image.fromarray((255 * (DARKEST + (1 - DARKEST) * light.clip(0, 1))).astype(np.uint8))
    return Image.composite(picture, Image.new("RGB", picture.size), mask)
