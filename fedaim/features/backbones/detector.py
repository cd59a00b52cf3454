"""What the backbones that find regions have in common."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from fedaim.features.backbones.base import Backbone
from fedaim.features.regions import pack_regions
from fedaim.settings.model import REGION_GRID


class Detector(Backbone):
    def __init__(self, weights_id: str, side: int) -> None:
        super().__init__(f"{weights_id}-{side}px", REGION_GRID)
        self.side, self.longest_side = side, side * 5 // 3

    def features(self, images: Sequence[Image]) -> Tensor:
        # One at a time: in a padded batch, an image's regions would depend on its neighbours.
        found = ([part.cpu().numpy() for part in self.detect(image)] for image in images)
        return torch.from_numpy(np.stack([pack_regions(*parts) for parts in found]))

    @abstractmethod
    def detect(self, image: Image) -> tuple[Tensor, ...]:
        """The arguments of `pack_regions`."""
