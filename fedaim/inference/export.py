"""Writes a trained model, its frozen models and a model card to one folder that needs no network."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from fedaim.errors import FedaimError
from fedaim.features.backbones import open_backbone
from fedaim.features.model_folders import FROZEN
from fedaim.features.pretrained import noting_opened
from fedaim.inference.model_card import model_card
from fedaim.models.folder import BESIDE_PLAIN, DESCRIPTION, WEIGHTS, own_files, read_model, renamed
from fedaim.storage.files import write_atomically
from fedaim.storage.formats import MODEL

CARD = "README.md"


def export(folder: Path, out: Path, decoder: str | None = None, licence: str | None = None) -> list[str]:
    """`out` appears whole or not at all. Returns what the exported model still needs from elsewhere."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FedaimError(f"{out}: is not an empty folder. Choose another --out.")
    if (folder / CARD).exists() and (own_files(folder) / FROZEN).exists():
        raise FedaimError(f"{folder}: is exported already. Copy the folder as it is.")
    with noting_opened() as sources:
        model, features, trained_on = read_model(folder, decoder)
    backbone = open_backbone(features)
    if backbone.key != trained_on:
        raise FedaimError(
            f"{folder}: was trained on the backbone {trained_on}, and this machine has {backbone.key}. "
            "Export it on the machine that trained it."
        )
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        top, stored = Path(scratch, "draft"), MODEL.read(folder / DESCRIPTION)
        plain = model.export_plain(top)
        draft = top / BESIDE_PLAIN if plain else top
        (draft / FROZEN).mkdir(parents=True)
        frozen = {source.name: source.copy_to(draft / FROZEN) for source in sources}
        if copy := backbone.copy_to(draft / FROZEN):
            frozen[features.backbone] = copy
            stored["features"]["backbone"] = features.backbone
            if features.weights:
                stored["features"]["weights"] = (copy / features.weights.name).relative_to(draft).as_posix()
        copies = {name: copy.relative_to(draft).as_posix() for name, copy in frozen.items()}
        stored = renamed(stored, {name: f"./{copy}" for name, copy in copies.items() if Path(name).is_absolute()})
        MODEL.write(draft / DESCRIPTION, stored)
        shutil.copyfile(folder / WEIGHTS, draft / WEIGHTS)
        card, needs = model_card(folder.resolve(), draft, stored, copies, licence, plain)
        write_atomically(top / CARD, card)
        top.replace(out)
    return needs
