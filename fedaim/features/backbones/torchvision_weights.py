"""A torchvision model with its published weights or a local file."""

from pathlib import Path
from typing import Any

from fedaim.aimnet.weight_files import load_weights
from fedaim.errors import FedaimError, suggest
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

    def load(self, **options: Any) -> Any:
        from torchvision import models

        network = models.get_model(self.name, **options)
        try:
            network.load_state_dict(
                load_weights(self.file) if self.file else self.published.get_state_dict(weights_only=True)
            )
        except OSError as error:
            raise FedaimError(
                f"torchvision:{self.name}: its weights could not be downloaded ({error}). "
                "Name a local file in features.weights."
            ) from None
        except RuntimeError:
            raise FedaimError(f"{self.file}: does not hold {self.name}'s weights. Check the file.") from None
        return network.eval()
