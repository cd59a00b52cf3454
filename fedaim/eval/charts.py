"""Geometry for the reports' inline SVG charts. The templates draw and escape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    """Maps values to places in a chart, over a range widened to round ticks."""

    ticks: list[float]
    start: float
    end: float

    @classmethod
    def covering(cls, values: Sequence[float], start: float, end: float, smallest_step: float = 0) -> "Axis":
        low, high = min(values), max(values)
        rough = max((high - low) / 4, smallest_step, abs(high) / 100) or 1
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        return cls([round(i * step, 10) for i in range(first, last + 1)], start, end)

    def at(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


@dataclass(frozen=True)
class LineChart:
    title: str
    points: list[tuple[int, float]]
    x: Axis
    y: Axis
    marked: int | None = None
    note: str = ""


def line_chart(
    title: str, points: Sequence[tuple[int, float | None]], marked: int | None = None, note: str = ""
) -> LineChart | None:
    """Its x is in percent of the width and its y in pixels, so that the labels keep their size on any screen."""
    known = [(x, y) for x, y in points if y is not None]
    if not known:
        return None
    x = Axis.covering([0, *(x for x, _ in points)], 0, 100, smallest_step=1)
    return LineChart(title, known, x, Axis.covering([y for _, y in known], 150, 12), marked, note)
