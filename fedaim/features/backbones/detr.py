"""Regions from DETR (Carion et al., ECCV 2020), through transformers."""

import threading
from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from fedaim.features.backbones.detector import Detector
from fedaim.features.pretrained import Pretrained
from fedaim.settings.model import REGIONS


class DetrBackbone(Detector):
    """A region's vector is its query's last state, and the convolutional map's mean inside its box."""

    def __init__(self, source: Pretrained, side: int) -> None:
        super().__init__(source.key, side)
        self.source = source
        self._seen = threading.local()
        names = source.config["id2label"]
        self.labels = [names.get(str(i), "") for i in range(1 + max(map(int, names)))]

    @cached_property
    def model(self) -> Any:
        network = self.source.load_model("AutoModelForObjectDetection")
        network.model.input_projection.register_forward_pre_hook(self._keep_map)
        return network.to(self.device, memory_format=torch.channels_last)

    def _keep_map(self, _: object, inputs: tuple[Tensor]) -> None:
        self._seen.feature_map = inputs[0]  # transformers does not return it

    @cached_property
    def processor(self) -> Any:
        return self.source.load("AutoImageProcessor")

    def detect(self, image: Image) -> tuple[Tensor, ...]:
        from torchvision.ops import box_convert, roi_align

        size = {"shortest_edge": self.side, "longest_edge": self.longest_side}
        pixels = self.processor(image, size=size, return_tensors="pt")["pixel_values"]
        found = self.model(pixel_values=pixels.to(self.device, memory_format=torch.channels_last))
        feature_map = self._seen.feature_map
        confidences, labels = found.logits[0].softmax(-1)[:, :-1].max(-1)  # the last class is "no object"
        best = confidences.argsort(descending=True, stable=True)[:REGIONS]
        boxes = box_convert(found.pred_boxes[0, best], "cxcywh", "xyxy").clamp(0, 1)
        height, width = feature_map.shape[-2:]
        on_map = boxes * boxes.new_tensor([width, height, width, height])
        inside = roi_align(feature_map.contiguous(), [on_map], output_size=1, aligned=True).flatten(1)
        queries = found.last_hidden_state[0, best]
        whole = torch.cat([found.encoder_last_hidden_state[0].mean(0), feature_map[0].mean((1, 2))])
        return whole, torch.cat([queries, inside], dim=1), boxes, confidences[best], labels[best]
