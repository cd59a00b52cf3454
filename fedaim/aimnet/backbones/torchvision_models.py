"""torchvision's convolutional classifiers, with published weights or a local file."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from PIL.Image import Image
from torch import Tensor, nn

from fedaim.aimnet.backbones.base import Backbone, content_id
from fedaim.aimnet.weight_files import load_weights
from fedaim.errors import FedaimError, suggest

_FAMILIES = ("resnet", "resnext", "wide_resnet", "regnet", "convnext", "efficientnet", "mobilenet", "vgg")


class TorchvisionBackbone(Backbone):
    def __init__(self, name: str, weights: Path | None, grid: int) -> None:
        from torchvision import models

        known = [model for model in models.list_models(models) if model.startswith(_FAMILIES)]
        if name not in known:
            raise FedaimError(f"features.backbone: torchvision has no '{name}'. {suggest(name, known)}")
        if weights and not weights.is_file():
            raise FedaimError(f"{weights}: is not a file. Check features.weights.")
        self.name, self.weights = name, weights
        self.published = models.get_model_weights(name)["DEFAULT"]
        super().__init__(f"{name}-{content_id([weights]) if weights else self.published.name}", grid)

    @cached_property
    def model(self) -> nn.Module:
        from torchvision import models

        network = models.get_model(self.name)
        try:
            network.load_state_dict(
                load_weights(self.weights) if self.weights else self.published.get_state_dict(weights_only=True)
            )
        except OSError as error:
            raise FedaimError(
                f"torchvision:{self.name}: its weights could not be downloaded ({error}). "
                "Name a local file in features.weights."
            ) from None
        except RuntimeError:
            raise FedaimError(f"{self.weights}: does not hold {self.name}'s weights. Check the file.") from None
        # Without `features`, the last two children are the pooling and the classifier.
        trunk = getattr(network, "features", None) or nn.Sequential(*list(network.children())[:-2])
        return trunk.eval().to(self.device)

    def features(self, images: Sequence[Image]) -> Tensor:
        transform = self.published.transforms()
        side = transform.crop_size[0]
        transform.resize_size = [side, side]  # squash: a crop would lose what captions mention
        return self.pool(self.model(torch.stack([transform(image) for image in images]).to(self.device)))
