"""Made-up films: the left half is bright with a large heart, and the lower half with an effusion."""

import json

import numpy as np
from PIL import Image

from tests.support import TINY

NORMAL = "The heart is normal in size. The lungs are clear. There is no pleural effusion or pneumothorax."
SETTINGS = TINY | {"rounds": 4}


def write_films(folder, first, count):
    """Returns the client's table."""
    folder.mkdir(parents=True)
    rows = []
    for number in range(first, first + count):
        rng = np.random.default_rng(number)
        heart, fluid = rng.random(2) < 0.25
        views = rng.integers(0, 90, (2, 24, 24))
        views[0, :, :12] += 120 * heart
        views[1, 12:] += 120 * fluid
        names = [f"{number}-{view}.png" for view in ("front", "side")]
        for name, view in zip(names, views, strict=True):
            Image.fromarray(view.astype(np.uint8)).save(folder / name)
        report = NORMAL.replace("normal in size", "enlarged") if heart else NORMAL
        report = report.replace("no pleural effusion or pneumothorax", "a small effusion") if fluid else report
        report += f" Seen by Doctor N{number}." * (number % 3 == 0)
        problems = (
            ["Cardiomegaly"] * int(heart) + ["Pleural Effusion"] * int(fluid) + [f"Rare{number}"] * (number % 40 == 0)
        )
        split = ("train", "train", "val", "test")[number % 4]
        rows.append({"image": names, "report": report, "problems": problems, "split": split})
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {"name": folder.name, "images": str(folder), "annotations": str(folder / "rows.jsonl")}


def federation_of(clients, task):
    return {"topology": "hfl", "features": {"backbone": "pixels"}, "clients": [c | {"task": task} for c in clients]}
