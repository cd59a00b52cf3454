"""A trained model on disk: model.json and model.safetensors."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fedaim.errors import FedaimError
from fedaim.features.backbones import Backbone, open_backbone
from fedaim.features.cache import Extractor
from fedaim.features.model_folders import FROZEN
from fedaim.features.pretrained import as_trained
from fedaim.models.families import family_of
from fedaim.models.seam import LocalModel
from fedaim.settings import catalog
from fedaim.settings.member import Member
from fedaim.settings.model import FeatureSettings
from fedaim.settings.stored import with_earlier_values
from fedaim.settings.view import DEFAULT_VIEW, EARLIER_VIEW, View
from fedaim.storage.checkpoints import Arrays
from fedaim.storage.files import write_atomically
from fedaim.storage.formats import MODEL

DESCRIPTION, WEIGHTS = "model.json", "model.safetensors"
_ONLY_FOR_TRAINING = {"concepts", "phrases", "detector", "text_encoder", "own_pooling"}
BESIDE_PLAIN = "fedaim"


def save_model(
    folder: Path,
    model: LocalModel,
    member: Member,
    features: FeatureSettings,
    extractor: Extractor,
    view: View = DEFAULT_VIEW,
) -> None:
    sha256 = write_weights(folder, model)
    MODEL.write(
        folder / DESCRIPTION,
        {
            "features": features.model_dump(mode="json", exclude=_ONLY_FOR_TRAINING),
            "backbone_key": extractor.key,
            "in_int8": extractor.in_int8,
            "view": view.model_dump(mode="json"),
            "weights_sha256": sha256,
            "task": member.task,
            "decoder": member.decoder,
            **model.description(),
        },
    )


def write_weights(folder: Path, model: LocalModel) -> str:
    """Returns their SHA-256."""
    weights = save(model.weights())
    write_atomically(folder / WEIGHTS, weights)
    return hashlib.sha256(weights).hexdigest()


def own_files(folder: Path) -> Path:
    """An export for plain transformers has fedaim's files in a folder of their own."""
    return folder / BESIDE_PLAIN if (folder / BESIDE_PLAIN / DESCRIPTION).is_file() else folder


def read_model(folder: Path, decoder: str | None = None) -> tuple[LocalModel, FeatureSettings, str]:
    """The model, its backbone's settings, and the key of the weights that it was trained on."""
    path = folder / DESCRIPTION
    if not path.is_file():
        found = sorted(path.parent for path in folder.glob(f"clients/*/{DESCRIPTION}"))
        fix = f"Name one client's folder, such as {found[0]}." if found else "Name a run's clients/NAME folder."
        raise FedaimError(f"{folder}: holds no model.json. {fix}")
    # An exported model names its copy of a local frozen model by a path inside the folder.
    inside = {f"./{FROZEN}/{copy.name}": str(copy.absolute()) for copy in folder.glob(f"{FROZEN}/*")}
    stored = renamed(MODEL.read(path), inside)
    try:
        family = family_of(_trusted_decoder(folder, stored["decoder"], decoder))
        table = with_earlier_values(FeatureSettings, stored["features"], str(path), whole=False)
        features = FeatureSettings.model_validate(table, context={"folder": folder.absolute()})
        features = features.replace(backbone=as_trained(features.backbone, stored["backbone_key"]))
        model = family.rebuild(stored, str(path))
        model.load_weights(_read_weights(folder / WEIGHTS, stored["weights_sha256"]))
        return model.eval(), features, stored["backbone_key"]
    except (ValidationError, KeyError, TypeError, RuntimeError):
        raise FedaimError(
            f"{folder}: model.json is damaged or belongs to other weights. Copy the whole folder again."
        ) from None


def backbone_for(folder: Path, features: FeatureSettings) -> Backbone:
    """A model that was trained on exact features gets exact ones."""
    backbone = open_backbone(features)
    backbone.in_int8 &= bool(MODEL.read(folder / DESCRIPTION).get("in_int8"))
    return backbone


def weights_id(folder: Path) -> str | None:
    """Files beside the model name it by this. Release 0.1 stored none."""
    return MODEL.read(folder / DESCRIPTION)["weights_sha256"]


def read_view(folder: Path) -> View:
    """How the model saw its training images. Releases 0.1 and 0.2 had one way, and stored none."""
    stored = MODEL.read(folder / DESCRIPTION)
    try:
        return View.model_validate(stored["view"]) if "view" in stored else EARLIER_VIEW
    except ValidationError:
        raise FedaimError(
            f"{folder}: model.json has a `view` that this fedaim does not know. If a newer one wrote it, upgrade."
        ) from None


def renamed(value: Any, names: Mapping[str, str]) -> Any:
    """A description with other names for its frozen models. Lists hold words, and are left alone."""
    if isinstance(value, dict):
        return {key: renamed(inner, names) for key, inner in value.items()}
    return names.get(value, value) if isinstance(value, str) else value


def _trusted_decoder(folder: Path, name: str, trusted: str | None) -> catalog.Decoder:
    if catalog.is_own_decoder(name) and name != trusted:
        raise FedaimError(
            f"{folder}: needs the class '{name}', and importing it runs its code. If you trust it, "
            "give that name in --decoder (in Python, `decoder`)."
        )
    if (entry := catalog.find(name)) is None:
        raise FedaimError(f"{folder}: has the decoder {name!r:.60}, which this fedaim does not know. Upgrade fedaim.")
    return entry


def _read_weights(path: Path, sha256: str | None) -> Arrays:
    try:
        content = path.read_bytes()
        if sha256 in (None, hashlib.sha256(content).hexdigest()):
            return load(content)
    except OSError as error:
        raise FedaimError(f"{path}: cannot be read ({error.strerror}). Copy the whole folder again.") from None
    except SafetensorError:
        pass
    raise FedaimError(f"{path}: is damaged or belongs to another model. Copy the whole folder again.")
