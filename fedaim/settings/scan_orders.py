"""Mamba-ND's notation for scan orders, such as "W+W-H+H-" or "[H+H-][W+W-]"."""

import re
from typing import Literal, NamedTuple

Layer = Literal["standard", "bidirectional", "nd-ssm", "multi-head"]
AXES = {"L": -1, "W": -1, "H": -2, "T": -3}


class Direction(NamedTuple):
    axis: int  # counted from the grid's end; the one that changes fastest
    reverse: bool


def alternating(dimensions: int) -> str:
    return "W+W-H+H-T+T-"[: 4 * dimensions]


def parse_order(order: str, dimensions: int) -> list[list[Direction]]:
    """Directions in groups; brackets put several into one."""
    text = re.sub(r"[\s,]", "", order.upper())
    one = r"[LWHT][+-]"
    if not re.fullmatch(rf"({one}|\[({one})+\])+", text):
        raise ValueError(f'\'{order}\' is not a scan order. Write it like "W+W-H+H-" or "[H+H-][W+W-]"')
    groups = [
        [Direction(AXES[axis], sign == "-") for axis, sign in re.findall(one, group)]
        for group in re.findall(rf"\[.*?\]|{one}", text)
    ]
    if any(-direction.axis > dimensions for group in groups for direction in group):
        raise ValueError(f"'{order}' scans an axis that a {dimensions}-D grid does not have")
    return groups
