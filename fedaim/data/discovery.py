"""Looks through a site's folder for images and annotation files, for `fedaim init`."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from fedaim.data.image_folder import ImageFolder, list_images
from fedaim.data.json_formats import other_half
from fedaim.data.readers import METADATA_FILES, SPLIT_NAMES, Reader
from fedaim.data.splits import read_name_list
from fedaim.errors import FedaimError
from fedaim.machine.terminal import log
from fedaim.settings.base import Task

_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".token", ".parquet", ".xlsx")
TASKS: tuple[Task, ...] = ("vqa", "captioning")


def discover(folder: Path) -> list[dict[str, Any]]:
    """One client's data settings for each task that the folder has annotations for."""
    images = list_images(folder)
    if not images:
        raise FedaimError(f"{folder}: holds no images. Name a folder with images and annotation files in it.")
    stems = {str((folder / image).with_suffix("")) for image in images}
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in _SUFFIXES
        and path.name.lower() not in METADATA_FILES
        and str(path.with_suffix("")) not in stems
    ]
    lists: dict[str, Path] = {}
    found: dict[Task, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    named: dict[Task, set[str]] = defaultdict(set)
    for path in files:
        split = _split_in(path.name)
        try:
            if split and read_name_list(path, "utf-8"):
                lists[split] = path
            elif not ("annotations" in path.name.lower() and other_half(path)):
                task, names = _read(path)
                found[task][split or "annotations"].append(path)
                named[task].update(names)
        except FedaimError as error:
            log.warning("Left out %s", error)
    if not found:
        task, _ = _read(folder)
        return [{"task": task, "images": folder}]
    clients = []
    for task, by_role in sorted(found.items()):
        chosen = {role: paths[0] for role, paths in by_role.items()}
        others = [path for paths in by_role.values() for path in paths[1:]]
        if "train" in chosen and "annotations" in chosen:
            others.append(chosen.pop("annotations"))
        if "annotations" in chosen:
            chosen = {**lists, **chosen}
        clients.append({"task": task, "images": _home(folder, images, named[task]), **chosen, "others": others})
    return clients


def _split_in(name: str) -> str | None:
    words = re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)


def _read(path: Path) -> tuple[Task, set[str]]:
    """The task that the annotations are for, and the images that they name."""
    for task in TASKS:
        try:
            samples = Reader(task).read([path])
        except FedaimError:
            if task == TASKS[-1]:
                raise
            continue
        if samples[0].question if task == "vqa" else any(sample.references for sample in samples):
            return task, {sample.image for sample in samples}
    raise FedaimError(f"{path}: holds neither captions nor questions.")


def _home(folder: Path, images: list[str], named: set[str]) -> Path:
    """The subfolder with the most images if it holds all that are named; else what holds every image."""
    parents = [str(Path(image).parent) for image in images]
    fullest = ImageFolder(folder / max(set(parents), key=parents.count), follow_links=True)
    try:
        if sum(fullest.locate(name) is None for name in named) <= len(named) // 100:
            return fullest.root
    except FedaimError:
        pass
    return folder / os.path.commonpath(parents)
