"""A torchvision model with its published weights or a local file."""

from pathlib import Path
from typing import Any

import torch

from fedaim.aimnet.weight_files import load_weights
from fedaim.errors import FedaimError, suggest
from fedaim.features.model_folders import carry, check_carried, find_carried
from fedaim.features.pretrained import content_id

DETECTORS = "fasterrcnn"
_FAMILIES = ("resnet", "resnext", "wide_resnet", "regnet", "convnext", "efficientnet", "mobilenet", "vgg", DETECTORS)


class TorchvisionWeights:
    def __init__(self, name: str, file: Path | None) -> None:
        from torchvision import models

        every = (*models.list_models(models), *models.list_models(models.detection))
        known = [model for model in every if model.startswith(_FAMILIES)]
        if name not in known:
            raise FedaimError(f"features.backbone: torchvision has no '{name}'. {suggest(name, known)}")
        if file and not file.is_file():
            raise FedaimError(f"{file}: is not a file. Check features.weights.")
        self.name, self.file = name, file
        self.published = models.get_model_weights(name)["DEFAULT"]
        self.key = f"{name}-{content_id([file]) if file else self.published.name}"
        self._carried = None if file else next(iter(find_carried("torchvision", self.key)), None)

    def load(self, **options: Any) -> Any:
        from torchvision import models

        network, file = models.get_model(self.name, **options), self._file()
        try:
            network.load_state_dict(load_weights(file))
        except RuntimeError:
            raise FedaimError(f"{file}: does not hold {self.name}'s weights. Check the file.") from None
        return network.eval()

    def copy_to(self, models: Path) -> Path:
        """Published weights are then found there by name. A local file must be named again in features.weights."""
        file = self._file()
        return carry({file.name: file}, models / "torchvision" / self.key)

    def _file(self) -> Path:
        if self.file:
            return self.file
        name = self.published.url.rpartition("/")[2]
        if self._carried:
            check_carried(self._carried)
            return self._carried / name
        cached = Path(torch.hub.get_dir(), "checkpoints", name)
        try:
            if not cached.is_file():
                self.published.get_state_dict(weights_only=True, check_hash=True)
        except (OSError, RuntimeError) as error:
            raise FedaimError(
                f"torchvision:{self.name}: its weights could not be downloaded ({error}). "
                "Name a local file in features.weights, or bring them with `fedaim fetch-models`."
            ) from None
        return cached
