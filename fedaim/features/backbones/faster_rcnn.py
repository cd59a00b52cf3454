"""Regions from torchvision's Faster R-CNN (Ren et al., NeurIPS 2015)."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from fedaim.features.backbones.detector import Detector
from fedaim.features.backbones.torchvision_weights import TorchvisionWeights
from fedaim.settings.model import REGIONS


class FasterRcnnBackbone(Detector):
    """A region's vector is the box head's output for its final box."""

    def __init__(self, name: str, weights: Path | None, side: int) -> None:
        self.source = TorchvisionWeights(name, weights)
        super().__init__(self.source.key, side)
        self.labels = list(self.source.published.meta["categories"])

    @cached_property
    def model(self) -> Any:
        from torchvision.ops import FrozenBatchNorm2d

        network = self.source.load(
            weights_backbone=None,
            min_size=self.side,
            max_size=self.longest_side,
            box_score_thresh=0.0,
            box_detections_per_img=REGIONS,
        )
        if self.source.name == "fasterrcnn_resnet50_fpn":  # trained with no epsilon, as torchvision's builder notes
            for module in network.modules():
                if isinstance(module, torch.nn.BatchNorm2d | FrozenBatchNorm2d):
                    module.eps = 1e-30
        return network.to(self.device)

    def detect(self, image: Image) -> tuple[Tensor, ...]:
        heads = self.model.roi_heads
        batch, _ = self.model.transform([self.source.published.transforms()(image).to(self.device)])
        maps = self.model.backbone(batch.tensors)
        (found,), _ = heads(maps, self.model.rpn(batch, maps)[0], batch.image_sizes)
        height, width = batch.image_sizes[0]
        whole = found["boxes"].new_tensor([[0, 0, width, height]])
        vectors = heads.box_head(heads.box_roi_pool(maps, [torch.cat([whole, found["boxes"]])], batch.image_sizes))
        return vectors[0], vectors[1:], found["boxes"] / whole[:, [2, 3, 2, 3]], found["scores"], found["labels"]
