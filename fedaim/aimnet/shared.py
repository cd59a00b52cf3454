"""The part of every site's model that the server holds."""

from dataclasses import dataclass

import torch
from torch import nn

from fedaim.aimnet.concept_map import ConceptMap
from fedaim.aimnet.concepts import MultipleInstanceDetector, ZeroShotDetector
from fedaim.aimnet.model import AimNet
from fedaim.settings.model import ModelSettings


@dataclass(frozen=True)
class InputShape:
    """What the extractors deliver. It follows from the agreed settings, so it is the same at every site."""

    feature_width: int
    grid: int
    concepts: int
    zero_shot: bool


class SharedEncoder(nn.Module):
    def __init__(self, settings: ModelSettings, shape: InputShape) -> None:
        super().__init__()
        self.aimnet = AimNet(settings, shape.feature_width, shape.grid)
        self.detector: ZeroShotDetector | MultipleInstanceDetector | None = None
        if settings.uses_concepts and shape.zero_shot:
            self.detector = ZeroShotDetector(shape.concepts, shape.feature_width)
        elif settings.uses_concepts:
            self.detector = MultipleInstanceDetector(shape.concepts, shape.feature_width, settings.width)
        self.concept_map = None
        if settings.concept_map:
            self.concept_map = ConceptMap(shape.feature_width, shape.concepts, settings.width)


def initial_encoder(settings: ModelSettings, shape: InputShape, seed: int) -> SharedEncoder:
    torch.manual_seed(seed)
    return SharedEncoder(settings, shape)
