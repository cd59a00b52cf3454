"""Writes a trained model, its frozen models and a model card to one folder that needs no network."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from fedaim.errors import FedaimError
from fedaim.features.batches import Batches
from fedaim.features.model_folders import FROZEN
from fedaim.features.pretrained import noting_opened
from fedaim.inference.model_card import Pruning, model_card
from fedaim.inference.site_data import site_dataset
from fedaim.inference.threshold import thresholds_for
from fedaim.machine.devices import pick_device
from fedaim.models.abilities import Tuned, cache_for
from fedaim.models.folder import (
    BESIDE_PLAIN,
    DESCRIPTION,
    WEIGHTS,
    backbone_for,
    own_files,
    read_model,
    renamed,
    write_weights,
)
from fedaim.models.pruning import pruned
from fedaim.storage.files import write_atomically
from fedaim.storage.formats import MODEL
from fedaim.training.calibration import Calibration, SiteData
from fedaim.training.handover import Handover

CARD = "README.md"


def export(
    folder: Path,
    out: Path,
    decoder: str | None = None,
    licence: str | None = None,
    data: Path | None = None,
    accuracy: float | None = None,
) -> list[str]:
    """`out` appears whole or not at all. Returns what whoever hands it over must know.

    `data` is the federation's file, for a model whose run did not work out which texts may stay.
    """
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FedaimError(f"{out}: is not an empty folder. Choose another --out.")
    if (folder / CARD).exists() and (own_files(folder) / FROZEN).exists():
        raise FedaimError(f"{folder}: is exported already. Copy the folder as it is.")
    with noting_opened() as sources:
        model, features, trained_on = read_model(folder, decoder)
    backbone = backbone_for(folder, features)
    if backbone.key != trained_on:
        raise FedaimError(
            f"{folder}: was trained on the backbone {trained_on}, and this machine has {backbone.key}. "
            "Export it on the machine that trained it."
        )
    stored, calibration, handover = MODEL.read(folder / DESCRIPTION), Calibration.load(folder), Handover.load(folder)
    if handover is None and data:
        dataset = site_dataset(folder, model.tasks[0], data, must_match=True)
        (cache := cache_for(model, backbone)).fill(dataset)
        site, model = SiteData(dataset, cache, Batches.of(dataset, "train", cache)), model.to(pick_device())
        calibration = Calibration.fitted(model, site)
        handover = Handover.of(model, stored["decoder"], site, calibration, {})
    whole = stored
    if handover:
        if handover.description is None:
            raise FedaimError(
                f"{folder}: would have nothing left to say without the answers and words that only one group had, "
                "and an export never holds those. Train it on data in which they recur."
            )
        model = pruned(model, stored["decoder"], handover.description)
        stored = stored | (handover.description if handover.tested else {})
        calibration.confidence = handover.confidence
    calibration.accuracy = accuracy
    thresholds_for(calibration, model.tasks, accuracy, folder)
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        top = Path(scratch, "draft")
        plain = model.export_plain(top) if isinstance(model, Tuned) else None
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
        if handover and handover.tested:
            stored["weights_sha256"] = write_weights(draft, model)
        else:
            shutil.copyfile(folder / WEIGHTS, draft / WEIGHTS)
        MODEL.write(draft / DESCRIPTION, stored)
        if handover:
            calibration.save(draft)
        pruning = Pruning(whole, handover.tested) if handover else None
        card, needs = model_card(folder.resolve(), draft, stored, copies, licence, plain, pruning, calibration)
        write_atomically(top / CARD, card)
        top.replace(out)
    return needs
