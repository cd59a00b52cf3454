"""What the captioner and the answerer have in common: a decoder on aimNet's output."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from fedaim.aimnet.shared import SharedEncoder
from fedaim.data.samples import Sample
from fedaim.features.batches import Batches, Groups
from fedaim.models.aimnet_input import AimNetInput
from fedaim.models.attention_picture import spotlight
from fedaim.models.encoded import Encoded
from fedaim.models.evidence import concepts_behind
from fedaim.models.listed_words import MAP_WEIGHTS
from fedaim.models.seam import Explanation, LocalModel
from fedaim.models.spec import ModelSpec
from fedaim.models.text.spelling import spelling_vectors


class AimNetModel(AimNetInput, LocalModel):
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

    def calibrate(self, train: Batches, validate: Callable[[], float]) -> float | None:
        """On a tie the smallest weight wins, as it changes the decoder's words least."""
        if self.shared.concept_map is None:
            return None

        def score_with(weight: float) -> float:
            self.map_weight.fill_(weight)
            return validate()

        chosen = max(MAP_WEIGHTS, key=score_with) if len(self.shared.concept_map.columns) else 0.0
        self.map_weight.fill_(chosen)
        return chosen

    def loss(self, features: Tensor, groups: Groups) -> Tensor:
        encoded = self.encode(features)
        texts = (" ".join(map(self.describing_text, group)) for group in groups)
        return self.decoder_loss(encoded, groups) + self.detector_loss(encoded, texts)

    def explain(self, features: Tensor, predictions: Sequence[str]) -> list[Explanation]:
        return [Explanation(concepts) for concepts in self.noticed(features)]

    def row_names(self) -> dict[str, Sequence[str]]:
        return super().row_names() | self.spec.rows_of_texts

    def image_vectors(self, features: Tensor) -> Tensor:
        return self.listed.images(features)

    def question_vectors(self, questions: Sequence[str]) -> Tensor:
        return spelling_vectors(questions)

    def concepts_behind(self, features: Tensor, said: Sample) -> list[str]:
        return concepts_behind(self, features, said)

    def surprises(self, encoded: Encoded, said: Sample) -> list[float]:
        """For each image, the loss of saying this of it."""
        rows = torch.arange(len(encoded.memory), device=encoded.memory.device).split(1)
        return [float(self.decoder_loss(encoded.of(row), [[said]])) for row in rows]

    def look(self, picture: Image, features: Tensor, said: Sample) -> Image:
        return spotlight(picture, features, self.spec, lambda seen: self.decoder_loss(self.encode(seen), [[said]]))

    @abstractmethod
    def describing_text(self, sample: Sample) -> str:
        """The part of a sample that names what is in its image."""

    @abstractmethod
    def decoder_loss(self, encoded: Encoded, groups: Groups) -> Tensor: ...
