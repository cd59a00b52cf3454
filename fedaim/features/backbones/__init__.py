"""Frozen visual extractors. Each turns an image into one vector for the whole and one for each cell or region."""

from fedaim.errors import FedaimError
from fedaim.features.backbones.base import Backbone
from fedaim.features.backbones.detr import DetrBackbone
from fedaim.features.backbones.faster_rcnn import FasterRcnnBackbone
from fedaim.features.backbones.imported import ImportedRegions
from fedaim.features.backbones.pixels import PixelBackbone
from fedaim.features.backbones.torchvision_models import TorchvisionBackbone
from fedaim.features.backbones.torchvision_weights import DETECTORS
from fedaim.features.backbones.transformers_models import TransformersBackbone
from fedaim.features.pretrained import Pretrained
from fedaim.features.regions import IMPORTED
from fedaim.settings.model import FeatureSettings

__all__ = ["Backbone", "open_backbone"]


def open_backbone(settings: FeatureSettings) -> Backbone:
    """Weights load on first use, so a run whose features are all cached never loads them."""
    backbone = _choose(settings)
    backbone.frames = settings.frames
    if backbone.grid != settings.grid:
        raise FedaimError(f"features.grid: {settings.backbone} gives regions, not a grid. Remove the setting.")
    return backbone


def _choose(settings: FeatureSettings) -> Backbone:
    name = settings.backbone.partition(":")[2]
    if settings.backbone == "pixels":
        return PixelBackbone(settings.grid)
    if settings.backbone.startswith(IMPORTED):
        return ImportedRegions(name)
    if settings.backbone.startswith(f"torchvision:{DETECTORS}"):
        return FasterRcnnBackbone(name, settings.weights, settings.side)
    if settings.backbone.startswith("torchvision:"):
        return TorchvisionBackbone(name, settings.weights, settings.grid)
    source = Pretrained(settings.backbone, "features.backbone")
    if source.config.get("model_type") == "detr":
        return DetrBackbone(source, settings.side)
    return TransformersBackbone(source, settings.grid)
