"""Frozen visual extractors. Each turns an image into one vector for the whole and one for each cell or region."""

from fedaim.aimnet.backbones.base import Backbone
from fedaim.aimnet.backbones.detr import DetrBackbone
from fedaim.aimnet.backbones.faster_rcnn import FasterRcnnBackbone
from fedaim.aimnet.backbones.imported import ImportedRegions
from fedaim.aimnet.backbones.pixels import PixelBackbone
from fedaim.aimnet.backbones.torchvision_models import TorchvisionBackbone
from fedaim.aimnet.backbones.torchvision_weights import DETECTORS
from fedaim.aimnet.backbones.transformers_models import TransformersBackbone
from fedaim.aimnet.pretrained import Pretrained
from fedaim.config import FeatureSettings
from fedaim.errors import FedaimError
from fedaim.regions import IMPORTED

__all__ = ["Backbone", "open_backbone"]


def open_backbone(settings: FeatureSettings) -> Backbone:
    """Weights load on first use, so a run whose features are all cached never loads them."""
    backbone = _choose(settings)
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
