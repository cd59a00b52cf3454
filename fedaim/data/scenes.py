"""Draws small scenes of shapes, with captions and questions that are true of them."""

import random
from dataclasses import dataclass

from PIL import Image, ImageDraw

COLOURS = {"red": (220, 50, 47), "green": (40, 160, 70), "blue": (40, 100, 220), "yellow": (240, 200, 30)}
SHAPES = ("circle", "square", "triangle")
COUNTS = {1: "one", 2: "two", 3: "three"}
# The rows and columns of a 6 x 6 grid that each place covers.
PLACES = {
    "top": [(row, column) for row in (0, 1) for column in range(6)],
    "bottom": [(row, column) for row in (4, 5) for column in range(6)],
}
CELL, OVERSAMPLING = 32, 2


@dataclass(frozen=True)
class Group:
    count: int
    colour: str
    shape: str
    place: str

    def phrase(self, one: str = "a") -> str:
        if self.count == 1:
            return f"{one} {self.colour} {self.shape}"
        return f"{COUNTS[self.count]} {self.colour} {self.shape}s"


def random_scene(rng: random.Random) -> list[Group]:
    """One or two groups, which differ in colour, shape and place."""
    size = rng.choice((1, 2))
    places = sorted(rng.sample(list(PLACES), size), reverse=True)
    looks = zip(rng.sample(list(COLOURS), size), rng.sample(SHAPES, size), places, strict=True)
    return [Group(rng.choice(list(COUNTS)), *look) for look in looks]


def draw(scene: list[Group], rng: random.Random) -> Image.Image:
    cell = CELL * OVERSAMPLING
    image = Image.new("RGB", (6 * cell, 6 * cell), (rng.randint(235, 250),) * 3)
    pen = ImageDraw.Draw(image)
    for group in scene:
        for row, column in rng.sample(PLACES[group.place], group.count):
            x, y = ((i + rng.uniform(0.46, 0.54)) * cell for i in (column, row))
            draw_shape(pen, group.shape, x, y, rng.uniform(0.39, 0.44) * cell, COLOURS[group.colour])
    return image.reduce(OVERSAMPLING)


def draw_shape(pen: ImageDraw.ImageDraw, shape: str, x: float, y: float, r: float, fill: tuple[int, ...]) -> None:
    if shape == "triangle":
        pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], fill)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)((x - r, y - r, x + r, y + r), fill)


def captions(scene: list[Group]) -> list[str]:
    placed = " and ".join(f"{group.phrase()} at the {group.place}" for group in scene)
    counted = " above ".join(group.phrase("one") for group in scene)
    return [f"{placed.capitalize()}.", f"A picture of {placed}.", f"{counted.capitalize()}."]


def questions(scene: list[Group], rng: random.Random) -> list[tuple[str, str]]:
    group, colour = rng.choice(scene), rng.choice([*COLOURS, *(group.colour for group in scene)])
    return [
        (f"What colour is at the {group.place}?", group.colour),
        (f"Which shape is {group.colour}?", group.shape),
        (f"How many {group.colour} shapes are there?", str(group.count)),
        (f"Is anything {colour}?", "yes" if colour in [group.colour for group in scene] else "no"),
        (f"Where are the {group.colour} shapes?", group.place),
    ]


def concept_words() -> list[str]:
    return [*COLOURS, *SHAPES, *COUNTS.values(), *PLACES]
