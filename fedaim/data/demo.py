"""Writes the demo's scenes in real file formats, beside a federation file to copy from."""

import csv
import io
import random
from collections.abc import Sequence
from pathlib import Path

from PIL.Image import Image

from fedaim.data import clips, scenes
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
CLIP_PLAN = """\
topology = "hfl"
seed = 0

[model]
encoder = "mamba-nd"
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


def write_clip_demo(folder: Path, clip_count: int = 200) -> Path:
    """Two sites that answer questions about clips, with every default but the decoder and the encoder."""
    path, header = folder / "federation.toml", "# The fedaim demo on clips. Paths are relative to this file.\n"
    if path.exists():
        if not path.read_bytes().startswith(header.encode()):
            raise FedaimError(f"{path}: is not the file of the demo on clips. Choose another --out.")
        return path
    text = header + CLIP_PLAN
    for name in ("site-a", "site-b"):
        write_clips(folder / name, clip_count, seed=name)
        text += f'\n[[clients]]\nname = "{name}"\ntask = "vqa"\ndecoder = "motion"\n{data_lines("vqa", f"{name}/")}'
    write_atomically(path, text)
    return path


def write_clips(folder: Path, count: int, seed: str) -> None:
    """`count` clips for training, a fifth as many for validation, and half as many for test, each with its reverse."""
    rng = random.Random(seed)
    for split, size in zip(SPLITS, (count, max(2, count // 5), max(1, count // 2)), strict=True):
        drawn = [clips.random_clip(rng) for _ in range(size)]
        captions, questions = [], []
        for number, clip in enumerate(drawn):
            names = [f"{split}_clip_{number:04}/{place}.png" for place in range(clip.length)]
            for name, frame in zip(names, clips.draw(clip), strict=True):
                _write_picture(folder / "images" / name, frame)
            for shown, frames in [(clip, names), *[(clip.reversed(), names[::-1])] * (split == "test")]:
                captions += [{"image": frames, "caption": text} for text in clips.captions(shown)]
                questions += [("|".join(frames), *pair) for pair in clips.questions(shown)]
        write_json(folder / FILE_NAMES["captioning"].format(split), captions)
        _write_questions(folder / FILE_NAMES["vqa"].format(split), questions)


def _write_picture(path: Path, picture: Image) -> None:
    content = io.BytesIO()
    picture.save(content, "PNG", compress_level=3)
    write_atomically(path, content.getvalue())


def _write_questions(path: Path, rows: Sequence[Sequence[str]]) -> None:
    table = io.StringIO()
    csv.writer(table).writerows([("image", "question", "answer"), *rows])
    write_atomically(path, table.getvalue())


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
            _write_picture(folder / "images" / name, scenes.draw(scene, rng))
        path = folder / FILE_NAMES[task].format(split)
        if task == "captioning":
            images = [{"id": number, "file_name": name} for number, name in enumerate(drawn, start)]
            texts = [(n, text) for n, scene in enumerate(drawn.values(), start) for text in scenes.captions(scene)]
            annotations = [{"id": i, "image_id": n, "caption": text} for i, (n, text) in enumerate(texts)]
            write_json(path, {"images": images, "annotations": annotations})
        else:
            rows = [(name, *pair) for name, scene in drawn.items() for pair in scenes.questions(scene, rng)]
            _write_questions(path, rows)
