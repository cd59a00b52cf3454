"""What the captioner and the answerer have in common: a decoder on aimNet's output."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from fedaim.aimnet.shared import SharedEncoder
from fedaim.data.samples import Sample
from fedaim.features.batches import Batches, Groups
from fedaim.features.seen import Seen
from fedaim.models.abilities import Explaining, Explanation, UsesMap, Validation
from fedaim.models.aimnet_input import AimNetInput
from fedaim.models.attention_picture import Layout, spotlight
from fedaim.models.encoded import Encoded
from fedaim.models.evidence import concepts_behind
from fedaim.models.listed_words import MAP_WEIGHTS
from fedaim.models.seam import LocalModel
from fedaim.models.spec import ModelSpec


class AimNetModel(AimNetInput, LocalModel, UsesMap, Explaining):
    # Prefixes of the decoder's weights that belong to the site's own words. Sharing a decoder leaves them out.
    at_home: tuple[str, ...] = ("home_",)

    def __init__(self, spec: ModelSpec, shared: SharedEncoder) -> None:
        super().__init__(spec, shared)
        self.tasks, self.input_shape = (spec.task,), spec.shape

    def description(self) -> dict[str, Any]:
        return self.spec.model_dump(mode="json")

    def shareable(self) -> dict[str, nn.Parameter]:
        """Parameters only, so the site's statistics, which are buffers, are never among them."""
        others = ("shared.", *self.at_home)
        own = {f"decoder.{name}": p for name, p in self.trainable().items() if not name.startswith(others)}
        return dict(self.shared.named_parameters()) | own

    def calibrate(self, train: Batches, judge: Validation) -> float | None:
        """On a tie the smallest weight wins, as it changes the decoder's words least."""
        if self.shared.concept_map is None:
            return None

        def score_with(weight: float) -> float:
            self.map_weight.fill_(weight)
            return judge.validate()

        with self.remembering():
            chosen = max(MAP_WEIGHTS, key=score_with) if len(self.shared.concept_map.columns) else 0.0
        self.map_weight.fill_(chosen)
        return chosen

    def loss(self, seen: Seen, groups: Groups) -> Tensor:
        encoded = self.encode(seen)
        texts = (" ".join(map(self.describing_text, group)) for group in groups)
        return self.decoder_loss(encoded, groups) + self.detector_loss(encoded, texts)

    def explain(self, seen: Seen, predictions: Sequence[str]) -> list[Explanation]:
        return [Explanation(concepts) for concepts in self.noticed(seen)]

    def row_names(self) -> dict[str, Sequence[str]]:
        return super().row_names() | self.spec.rows_of_texts

    def image_vectors(self, seen: Seen) -> Tensor:
        return self.listed.images(seen)

    def concepts_behind(self, seen: Seen, said: Sample) -> list[str]:
        return concepts_behind(self, seen, said)

    def surprises(self, encoded: Encoded, said: Sample) -> list[float]:
        """For each image, the loss of saying this of it."""
        rows = torch.arange(len(encoded.memory), device=encoded.memory.device).split(1)
        return [float(self.decoder_loss(encoded.of(row), [[said]])) for row in rows]

    def look(self, pictures: Sequence[Image], seen: Seen, said: Sample) -> Image:
        layout = Layout(self.spec.shape.grid, self.spec.labels is not None)
        return spotlight(pictures, seen, layout, lambda some: self.decoder_loss(self.encode(some), [[said]]))

    @abstractmethod
    def describing_text(self, sample: Sample) -> str:
        """The part of a sample that names what is in its image."""

    @abstractmethod
    def decoder_loss(self, encoded: Encoded, groups: Groups) -> Tensor: ...
