"""Frozen visual extractors. Each turns an image into one vector for the whole and one for each grid cell."""

from fedaim.aimnet.backbones.base import Backbone
from fedaim.aimnet.backbones.pixels import PixelBackbone
from fedaim.aimnet.backbones.torchvision_models import TorchvisionBackbone
from fedaim.aimnet.backbones.transformers_models import TransformersBackbone
from fedaim.config import FeatureSettings

__all__ = ["Backbone", "open_backbone"]


def open_backbone(settings: FeatureSettings) -> Backbone:
    """Weights load on first use, so a run whose features are all cached never loads them."""
    if settings.backbone == "pixels":
        return PixelBackbone(settings.grid)
    if settings.backbone.startswith("torchvision:"):
        return TorchvisionBackbone(settings.backbone.partition(":")[2], settings.weights, settings.grid)
    return TransformersBackbone(settings.backbone, settings.grid)
