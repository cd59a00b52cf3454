"""torchvision's convolutional classifiers."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from PIL.Image import Image
from torch import Tensor, nn

from fedaim.features.backbones.base import Backbone
from fedaim.features.backbones.torchvision_weights import TorchvisionWeights


class TorchvisionBackbone(Backbone):
    def __init__(self, name: str, weights: Path | None, grid: int) -> None:
        self.source = TorchvisionWeights(name, weights)
        super().__init__(self.source.key, grid)

    @cached_property
    def model(self) -> nn.Module:
        network = self.source.load()
        # Without `features`, the last two children are the pooling and the classifier.
        trunk = getattr(network, "features", None) or nn.Sequential(*list(network.children())[:-2])
        return trunk.to(self.device)

    def features(self, images: Sequence[Image]) -> Tensor:
        transform = self.source.published.transforms()
        side = transform.crop_size[0]
        transform.resize_size = [side, side]  # squash: a crop would lose what captions mention
        return self.pool(self.model(torch.stack([transform(image) for image in images]).to(self.device)))
