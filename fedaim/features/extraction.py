"""Joins a backbone to the feature cache and the concept list."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedaim.data.samples import Dataset
from fedaim.data.word_lists import all_concepts, read_concepts
from fedaim.errors import FedaimError
from fedaim.features.backbones import Backbone, open_backbone
from fedaim.features.cache import open_cache
from fedaim.features.word_vectors import word_vectors
from fedaim.settings.model import FeatureSettings


@dataclass(frozen=True)
class FeatureFacts:
    concepts: list[str]
    text_vectors: Tensor | None  # (words, feature width), if the backbone has a text side
    zero_shot: bool
    labels: list[str] | None  # the detector's, if the features are regions with boxes


class Features:
    def __init__(self, settings: FeatureSettings, second: Backbone | None = None) -> None:
        self.settings, self.backbone = settings, open_backbone(settings)
        self.cache = open_cache(self.backbone, second)
        has_all = settings.concepts is None and settings.specialist_words
        self._words = all_concepts() if has_all else read_concepts(settings.concepts, settings.phrases)
        self._zero_shot = self.backbone.has_text_side and settings.detector != "mil"
        if settings.detector == "zero-shot" and not self._zero_shot:
            raise FedaimError(
                f"features.detector: {settings.backbone} has no text side to score words with. "
                'Set it to "mil", or choose a backbone such as SigLIP.'
            )

    def prepare(self, dataset: Dataset) -> FeatureFacts:
        """The long step: extract whatever the cache lacks."""
        facts = FeatureFacts(self._words, self._text_vectors(), self._zero_shot, self.backbone.labels)
        self.cache.fill(dataset)
        self.backbone.unload()
        return facts

    def _text_vectors(self) -> Tensor | None:
        if not self.backbone.has_text_side:
            return None
        return torch.from_numpy(word_vectors(self.backbone, self._words).astype(np.float32))


def sampling_notes(dataset: Dataset, most: int, setting: str = "features.frames") -> list[str]:
    lengths = [length for length in dataset.lengths.values() if length > most]
    if not lengths:
        return []
    return [
        f"{len(lengths):,} samples have up to {max(lengths):,} frames. {most}, evenly spaced, are used ({setting})."
    ]
