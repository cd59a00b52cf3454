"""A trained model on disk: model.json and model.safetensors."""

from pathlib import Path

from pydantic import ValidationError
from safetensors.torch import save

from fedaim.aimnet.shared import SharedEncoder
from fedaim.aimnet.weight_files import load_weights
from fedaim.errors import FedaimError
from fedaim.models.decoders import model_for
from fedaim.models.on_aimnet import ModelSpec, SiteModel
from fedaim.settings.member import is_own_decoder
from fedaim.settings.model import FeatureSettings
from fedaim.storage.files import read_versioned_json, write_atomically, write_json

FORMAT = 1


def save_model(folder: Path, model: SiteModel, features: FeatureSettings, backbone_key: str) -> None:
    tensors = {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}
    write_atomically(folder / "model.safetensors", save(tensors))
    write_json(
        folder / "model.json",
        {
            "format": FORMAT,
            "features": features.model_dump(mode="json", include={"backbone", "weights", "grid", "side"}),
            "backbone_key": backbone_key,
            **model.spec.model_dump(mode="json"),
        },
    )


def read_model(folder: Path, decoder: str | None = None) -> tuple[SiteModel, FeatureSettings, str]:
    """The model, its backbone's settings, and the key of the weights that it was trained on."""
    if not (folder / "model.json").is_file():
        found = sorted(path.parent for path in folder.glob("clients/*/model.json"))
        fix = f"Name one client's folder, such as {found[0]}." if found else "Name a run's clients/NAME folder."
        raise FedaimError(f"{folder}: holds no model.json. {fix}")
    stored = read_versioned_json(folder / "model.json", FORMAT)
    try:
        spec = ModelSpec.model_validate(stored)
        if is_own_decoder(spec.decoder) and spec.decoder != decoder:
            raise FedaimError(
                f"{folder}: needs the class '{spec.decoder}', and importing it runs its code. If you trust it, "
                "give that name in --decoder (in Python, `decoder`)."
            )
        features = FeatureSettings.model_validate(stored["features"], context={"folder": folder.absolute()})
        model = model_for(spec, SharedEncoder(spec.settings, spec.shape))
        model.load_state_dict(load_weights(folder / "model.safetensors"))
        return model.eval(), features, stored["backbone_key"]
    except (ValidationError, KeyError, RuntimeError):
        raise FedaimError(
            f"{folder}: model.json is damaged or belongs to other weights. Copy the whole folder again."
        ) from None
