"""Regions that were computed elsewhere and put in the cache by `fedaim data import-regions`."""

from collections.abc import Sequence

from PIL.Image import Image
from torch import Tensor

from fedaim.errors import FedaimError
from fedaim.features.backbones.base import Backbone
from fedaim.features.regions import IMPORTED, imported_key
from fedaim.settings.model import REGION_GRID


class ImportedRegions(Backbone):
    def __init__(self, name: str) -> None:
        super().__init__(name, REGION_GRID)
        self.name, self.key, self.labels = name, imported_key(name), []

    def features(self, images: Sequence[Image]) -> Tensor:
        raise FedaimError(
            f"features.backbone: '{IMPORTED}{self.name}' lacks some of these images, and cannot compute any. Import "
            f"their regions with: fedaim data import-regions FILE.tsv --images FOLDER --name {self.name}"
        )
