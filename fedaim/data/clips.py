"""Draws short clips of one shape that moves, changes size and changes colour.

Each clip is as likely as its reverse, whose answers are the opposite. So no frame and no unordered set can answer.
"""

import random
from dataclasses import dataclass, replace

from PIL import Image, ImageDraw

from fedaim.data.scenes import COLOURS, SHAPES, draw_shape

MOVES = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
SIDE, OVERSAMPLING = 96, 2
FEWEST_FRAMES, MOST_FRAMES = 4, 8


@dataclass(frozen=True)
class Clip:
    shape: str
    colours: tuple[str, str]
    places: tuple[complex, complex]  # at the start and at the end, as shares of the side
    radii: tuple[float, float]
    length: int
    background: int

    def reversed(self) -> "Clip":
        return replace(self, colours=self.colours[::-1], places=self.places[::-1], radii=self.radii[::-1])

    @property
    def move(self) -> str:
        way = self.places[1] - self.places[0]
        return max(MOVES, key=lambda name: (way / complex(*MOVES[name])).real)

    @property
    def change(self) -> str:
        return "grows" if self.radii[1] > self.radii[0] else "shrinks"


def random_clip(rng: random.Random) -> Clip:
    middle = complex(rng.uniform(0.42, 0.58), rng.uniform(0.42, 0.58))
    way = complex(*rng.choice(list(MOVES.values()))) * rng.uniform(0.15, 0.25)
    first, last = rng.sample(list(COLOURS), 2)
    radii = rng.uniform(0.1, 0.14), rng.uniform(0.2, 0.26)
    length, background = rng.randint(FEWEST_FRAMES, MOST_FRAMES), rng.randint(235, 250)
    clip = Clip(rng.choice(SHAPES), (first, last), (middle - way, middle + way), radii, length, background)
    return rng.choice([clip, clip.reversed()])


def draw(clip: Clip) -> list[Image.Image]:
    side, frames = SIDE * OVERSAMPLING, []
    for late in range(clip.length):
        early, steps = clip.length - 1 - late, clip.length - 1
        place, radius = (side * (early * start + late * end) / steps for start, end in (clip.places, clip.radii))
        first, last = (COLOURS[name] for name in clip.colours)
        fill = tuple((early * a + late * b) // steps for a, b in zip(first, last, strict=True))
        frame = Image.new("RGB", (side, side), (clip.background,) * 3)
        draw_shape(ImageDraw.Draw(frame), clip.shape, place.real, place.imag, radius.real, fill)
        frames.append(frame.reduce(OVERSAMPLING))
    return frames


def captions(clip: Clip) -> list[str]:
    first, last = clip.colours
    return [
        f"A {first} {clip.shape} moves {clip.move}, {clip.change} and turns {last}.",
        f"A {clip.shape} {clip.change} as it moves {clip.move} and goes from {first} to {last}.",
    ]


def questions(clip: Clip) -> list[tuple[str, str]]:
    return [
        ("Which way does the shape move?", clip.move),
        ("What happens to its size?", f"it {clip.change}"),
        ("What colour does it start with?", clip.colours[0]),
        ("In which colour does the clip end?", clip.colours[1]),
    ]
