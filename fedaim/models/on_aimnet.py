"""What the captioner and the answerer have in common: a decoder on aimNet's output."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from fedaim.aimnet.shared import SharedEncoder
from fedaim.data.samples import Sample
from fedaim.features.batches import Groups
from fedaim.models.attention_picture import spotlight
from fedaim.models.blending import PREDICTOR_WEIGHTS, choose_weight
from fedaim.models.encoded import Encoded
from fedaim.models.reader import AimNetReader
from fedaim.models.seam import Explanation, LocalModel
from fedaim.models.spec import ModelSpec
from fedaim.storage.checkpoints import Arrays


class AimNetModel(AimNetReader, LocalModel):
    # Prefixes of the decoder's weights that belong to the site's own words. Sharing a decoder leaves them out.
    at_home: tuple[str, ...] = ("home_",)
    # Prefixes of the weights that have no part in a round's validation score.
    beside_rounds: tuple[str, ...] = ("shared.predictor.",)

    def __init__(self, spec: ModelSpec, shared: SharedEncoder) -> None:
        super().__init__(spec, shared)
        self.tasks, self.input_shape = (spec.task,), spec.shape
        self.register_buffer("reliance", torch.zeros(()))

    @property
    def predictor_weight(self) -> Tensor:
        """How much the concept predictor sways the choice of words; 0 while training. Files call it "reliance"."""
        return self.get_buffer("reliance")

    def description(self) -> dict[str, Any]:
        return self.spec.model_dump(mode="json")

    def shareable(self) -> dict[str, nn.Parameter]:
        """Parameters only, so the site's statistics, which are buffers, are never among them."""
        others = ("shared.", *self.at_home)
        own = {f"decoder.{name}": p for name, p in self.trainable().items() if not name.startswith(others)}
        return dict(self.shared.named_parameters()) | own

    def load_best(self, weights: Arrays) -> None:
        latest = {name: array for name, array in self.weights().items() if name.startswith(self.beside_rounds)}
        self.load_weights(weights | latest)

    def calibrate(self, validate: Callable[[], float]) -> dict[str, float]:
        """Try each weight for the predictor. On a tie the smallest wins, as it changes the decoder's words least."""
        if self.shared.predictor is None:
            return {}
        return {"predictor_weight": choose_weight(self.predictor_weight, PREDICTOR_WEIGHTS, validate)}

    def loss(self, features: Tensor, groups: Groups) -> Tensor:
        encoded = self.encode(features)
        texts = (" ".join(map(self.describing_text, group)) for group in groups)
        return self.decoder_loss(encoded, groups) + self.detector_loss(encoded, texts)

    def explain(self, features: Tensor, predictions: Sequence[str]) -> list[Explanation]:
        return [Explanation(concepts) for concepts in self.top_concepts(features)]

    def look(self, picture: Image, features: Tensor, said: Sample) -> Image:
        return spotlight(picture, features, self.spec, lambda seen: self.decoder_loss(self.encode(seen), [[said]]))

    @abstractmethod
    def describing_text(self, sample: Sample) -> str:
        """The part of a sample that names what is in its image."""

    @abstractmethod
    def decoder_loss(self, encoded: Encoded, groups: Groups) -> Tensor: ...
