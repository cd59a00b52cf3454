"""Writes the demo's scenes in real file formats, beside a federation file to copy from."""

import csv
import io
import random
from pathlib import Path

from fedaim.data import scenes
from fedaim.errors import FedaimError
from fedaim.settings.base import SPLITS
from fedaim.storage.files import write_atomically, write_json

PLAN = """\
# "hfl": one task. "vfl": different tasks on the same images. "ftl": different tasks and images.
topology = "ftl"
seed = 0
rounds = 12

# For photographs, delete [features], [model] and [training]: the defaults are made for them.
[features]
backbone = "pixels"
concepts = "concepts.txt"

[model]
width = 64
ffn = 128
dropout = 0.0

[training]
steps = 30
batch_size = 16
"""
FILE_NAMES = {"captioning": "captions_{}.json", "vqa": "questions_{}.csv"}
DEMO_SITES = {"captioner": "captioning", "answerer": "vqa"}
DEPLOYED_SITES = {"site-a": "captioning", "site-b": "captioning", "site-c": "vqa"}


def write_demo(folder: Path, sites: dict[str, str] = DEMO_SITES, scene_count: int = 1000) -> Path:
    """Each site has a folder of its own. Returns the federation file; an earlier demo is left as it is."""
    path = folder / "federation.toml"
    header = "# The fedaim demo. Paths are relative to this file.\n"
    if path.exists():
        if not path.read_bytes().startswith(header.encode()):
            raise FedaimError(f"{path}: is not the demo's file. Choose another --out.")
        return path
    concepts = "\n".join(scenes.concept_words()) + "\n"
    if (folder / "concepts.txt").exists() and (folder / "concepts.txt").read_bytes() != concepts.encode():
        raise FedaimError(f"{folder / 'concepts.txt'}: is not the demo's file. Choose another --out.")
    write_atomically(folder / "concepts.txt", concepts)
    text = header + PLAN
    for name, task in sites.items():
        write_site(folder / name, task, scene_count, seed=name)
        write_atomically(
            folder / name / "site.toml", "# This site's own file, for `fedaim client`.\n" + data_lines(task)
        )
        text += f'\n[[clients]]\nname = "{name}"\ntask = "{task}"\n{data_lines(task, f"{name}/")}'
    write_atomically(path, text)
    return path


def data_lines(task: str, prefix: str = "") -> str:
    files = "".join(f'{split} = "{prefix}{FILE_NAMES[task].format(split)}"\n' for split in SPLITS)
    return f'images = "{prefix}images"\n{files}'


def write_site(folder: Path, task: str, count: int, seed: str) -> None:
    """Four fifths for training, and a tenth each for validation and test."""
    rng = random.Random(seed)
    bounds = (0, count * 8 // 10, count * 9 // 10, count)
    for split, start, stop in zip(SPLITS, bounds, bounds[1:], strict=False):
        drawn = {f"scene_{number:04}.png": scenes.random_scene(rng) for number in range(start, stop)}
        for name, scene in drawn.items():
            picture = io.BytesIO()
            scenes.draw(scene, rng).save(picture, "PNG", compress_level=3)
            write_atomically(folder / "images" / name, picture.getvalue())
        path = folder / FILE_NAMES[task].format(split)
        if task == "captioning":
            images = [{"id": number, "file_name": name} for number, name in enumerate(drawn, start)]
            texts = [(n, text) for n, scene in enumerate(drawn.values(), start) for text in scenes.captions(scene)]
            annotations = [{"id": i, "image_id": n, "caption": text} for i, (n, text) in enumerate(texts)]
            write_json(path, {"images": images, "annotations": annotations})
        else:
            table = io.StringIO()
            rows = [(name, *pair) for name, scene in drawn.items() for pair in scenes.questions(scene, rng)]
            csv.writer(table).writerows([("image", "question", "answer"), *rows])
            write_atomically(path, table.getvalue())
