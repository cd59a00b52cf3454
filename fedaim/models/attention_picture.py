"""A picture of where a model looked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedaim.features.regions import BOX
from fedaim.features.seen import Seen
from fedaim.settings.model import REGION_GRID, REGIONS

DARKEST = 0.3  # the brightness of a part that counted for nothing


@dataclass(frozen=True)
class Layout:
    grid: int
    has_boxes: bool


def spotlight(
    pictures: Sequence[Image.Image], seen: Seen, layout: Layout, loss: Callable[[Seen], Tensor]
) -> Image.Image:
    """The pictures side by side, darkened wherever they gave no support to what was said.

    They are all of the sample's frames, or else the middle one, which then stands for all.
    """
    is_each = len(pictures) == seen.frames.shape[1]
    frames = [slice(place, place + 1) for place in range(len(pictures))] if is_each else [slice(None)]
    weights = np.stack([_support(seen, layout, loss, some) for some in frames])
    weights /= max(weights.max(), 1e-30)
    shown = seen.frames[0] if is_each else seen.middle_frame()
    lit = [_lit(*each, layout) for each in zip(pictures, weights, shown, strict=True)]
    height = max(picture.height for picture in lit)
    rows = [np.asarray(one.resize((round(one.width * height / one.height), height))) for one in lit]
    return Image.fromarray(np.concatenate(rows, axis=1))


@torch.no_grad()
def _support(seen: Seen, layout: Layout, loss: Callable[[Seen], Tensor], frames: slice) -> np.ndarray:
    """For each of 36 parts, how much `loss` rises once that part of these frames looks like the average one.

    A decoder's own attention weights would not do: aimNet has mixed the parts by then.
    """
    band = torch.arange(layout.grid) * REGION_GRID // layout.grid
    part_of_cell = (band[:, None] * REGION_GRID + band).flatten()
    vector = slice(BOX.start if layout.has_boxes else None)
    average, losses = seen.frames[:, frames, 1:, vector].mean(2, keepdim=True), []
    for part in range(-1, REGIONS):  # the first hides nothing
        hidden = seen.frames.clone()
        hidden[:, frames, 1:][:, :, part_of_cell == part, vector] = average
        losses.append(float(loss(replace(seen, frames=hidden))))
    return (np.array(losses[1:], np.float32) - np.float32(losses[0])).clip(min=0)


def _lit(picture: Image.Image, weights: np.ndarray, rows: Tensor, layout: Layout) -> Image.Image:
    if layout.has_boxes:
        light = np.zeros(picture.size[::-1], np.float32)
        boxes = (rows[1:, BOX].float().cpu().numpy() * np.tile(picture.size, 2)).round().astype(int)
        for weight, (left, top, right, bottom) in zip(weights, boxes, strict=True):
            light[top:bottom, left:right] = np.maximum(light[top:bottom, left:right], weight)
    else:
        grid = Image.fromarray(weights.reshape(REGION_GRID, -1))
        light = np.asarray(grid.resize(picture.size, Image.Resampling.BICUBIC))
    mask = Image.fromarray((255 * (DARKEST + (1 - DARKEST) * light.clip(0, 1))).astype(np.uint8))
    return Image.composite(picture, Image.new("RGB", picture.size), mask)
