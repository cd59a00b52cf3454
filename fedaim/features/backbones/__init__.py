"""Frozen visual extractors. Each turns an image into one vector for the whole and one for each cell or region."""

from pathlib import Path

from fedaim.errors import FedaimError
from fedaim.features import hub
from fedaim.features.backbones.base import Backbone
from fedaim.features.backbones.detr import DetrBackbone
from fedaim.features.backbones.faster_rcnn import FasterRcnnBackbone
from fedaim.features.backbones.imported import ImportedRegions
from fedaim.features.backbones.open_clip_files import OpenClipFiles
from fedaim.features.backbones.open_clip_models import OpenClipBackbone
from fedaim.features.backbones.pixels import SMALL_PIXELS, PixelBackbone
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
    if settings.backbone in ("pixels", SMALL_PIXELS):
        return PixelBackbone(settings.grid, settings.backbone)
    if settings.backbone.startswith(IMPORTED):
        return ImportedRegions(name)
    if settings.backbone.startswith(f"torchvision:{DETECTORS}"):
        return FasterRcnnBackbone(name, settings.weights, settings.side)
    if settings.backbone.startswith("torchvision:"):
        return TorchvisionBackbone(name, settings.weights, settings.grid)
    if _is_open_clip(settings.backbone):
        return OpenClipBackbone(OpenClipFiles(settings.backbone, "features.backbone"), settings.grid)
    source = Pretrained(settings.backbone, "features.backbone")
    if source.config.get("model_type") == "detr":
        return DetrBackbone(source, settings.side)
    return TransformersBackbone(source, settings.grid)


def _is_open_clip(name: str) -> bool:
    """A folder that holds a model in both formats is read with transformers."""
    if not Path(name).is_absolute():
        return name.startswith(hub.OPEN_CLIP.prefix)
    in_both = Path(name, hub.TRANSFORMERS.config).exists() and any(Path(name).glob(hub.TRANSFORMERS.weight_files))
    return Path(name, hub.OPEN_CLIP.config).exists() and not in_both
