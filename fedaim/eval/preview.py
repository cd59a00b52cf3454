"""A sheet of samples as a model will see them, each with its text."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass

from PIL import Image

from fedaim.data.images.decoding import Wanted
from fedaim.data.samples import Dataset, Sample
from fedaim.data.splits import by_image
from fedaim.eval.pages import render
from fedaim.settings.base import SPLITS

MOST_IMAGES, MOST_TEXTS, SIDE = 24, 5, 320  # of each split; of each image; pixels


@dataclass(frozen=True)
class Shown:
    name: str
    jpeg: str  # in base64
    frames: int
    length: int
    samples: list[Sample]
    more: int  # questions that are not listed


def preview(datasets: Mapping[str, Dataset], frames: int) -> str:
    """Evenly spaced images of each split, after any that come out blank. `frames` is the most that a model takes."""
    sites = {}
    for name, dataset in datasets.items():
        groups: dict[str, dict[str, list[Sample]]] = {split: by_image(dataset.of_both_tasks(split)) for split in SPLITS}
        blank = {image: found[image] for found in groups.values() for image in found if image in dataset.blank}
        parts = {"blank": blank, **groups} if blank else groups
        sites[name] = (
            dataset.notes,
            [(part, len(found), _some(dataset, found, frames)) for part, found in parts.items()],
        )
    return render("preview.html", sites=sites)


def _some(dataset: Dataset, groups: dict[str, list[Sample]], frames: int) -> list[Shown]:
    names, shown = list(groups), []
    for image in (names[place] for place in Wanted(MOST_IMAGES).of(len(names))):
        pictures, samples = dataset.open_frames(image, frames, SIDE), groups[image]
        counts = len(pictures), dataset.lengths.get(image, 1)
        shown.append(Shown(image, _jpeg(pictures), *counts, samples[:MOST_TEXTS], len(samples[MOST_TEXTS:])))
    return shown


def _jpeg(frames: list[Image.Image]) -> str:
    """Several are laid out to be read like lines of text."""
    across, content = next(n for n in range(1, len(frames) + 1) if n * n >= len(frames)), io.BytesIO()
    width, height = (max(1, side * SIDE // (across * max(frames[0].size))) for side in frames[0].size)
    gap = 2 * (across > 1)
    sheet = Image.new("RGB", (across * (width + gap) - gap, -(-len(frames) // across) * (height + gap) - gap), "white")
    for place, frame in enumerate(frames):
        sheet.paste(frame.resize((width, height)), (place % across * (width + gap), place // across * (height + gap)))
    sheet.save(content, "JPEG", quality=90)
    return base64.b64encode(content.getvalue()).decode()
