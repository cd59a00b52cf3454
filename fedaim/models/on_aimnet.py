"""What the captioner and the answerer have in common: features > concepts > aimNet."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.concepts import (
    MultipleInstanceDetector,
    ZeroShotDetector,
    public_meanings,
    public_vectors,
    seeded_vectors,
)
from fedaim.aimnet.shared import SharedEncoder
from fedaim.data.samples import Sample
from fedaim.features.batches import Groups
from fedaim.features.regions import BOX
from fedaim.models.attention_picture import spotlight
from fedaim.models.blending import PREDICTOR_WEIGHTS
from fedaim.models.encoded import Encoded, look_up
from fedaim.models.seam import Explanation, LocalModel
from fedaim.models.spec import ModelSpec
from fedaim.models.vocabulary import ConceptIndex, Vocabulary
from fedaim.settings.model import REGIONS
from fedaim.storage.checkpoints import Arrays


class AimNetModel(LocalModel):
    feature_mean: Tensor
    feature_scale: Tensor
    usual_scores: Tensor
    concept_rows: Tensor
    row_concepts: Tensor

    def __init__(self, spec: ModelSpec, shared: SharedEncoder) -> None:
        super().__init__()
        self.spec, self.shared = spec, shared
        self.tasks, self.input_shape = (spec.task,), spec.shape
        self.vocabulary, self.concept_index = Vocabulary(spec.words), ConceptIndex(spec.concepts)
        # One table for text and concepts: the vocabulary, then the concepts that it lacks.
        rows, size = [], len(self.vocabulary)
        for word in spec.concepts:
            row = self.vocabulary.find(word)
            rows.append(size if row is None else row)
            size += row is None
        self.embedding = nn.Parameter(torch.zeros(size, spec.settings.width))
        # The concept that each row is a form of, as a column of `Encoded.evidence`.
        related = F.pad(self.concepts_of(self.vocabulary.words), (0, size - len(self.vocabulary)))
        related[rows] = torch.arange(len(rows))
        self.register_buffer("row_concepts", related, persistent=False)
        self.register_buffer("concept_rows", torch.tensor(rows), persistent=False)
        self.register_buffer("feature_mean", torch.zeros(2, spec.shape.feature_width))  # whole, cells
        self.register_buffer("feature_scale", torch.ones(2, spec.shape.feature_width))
        self.register_buffer("usual_scores", torch.zeros(len(spec.concepts)))
        self.register_buffer("reliance", torch.zeros(()))

    @property
    def predictor_weight(self) -> Tensor:
        """How much the concept predictor sways the choice of words; 0 while training. Files call it "reliance"."""
        return self.get_buffer("reliance")

    def description(self) -> dict[str, Any]:
        return self.spec.model_dump(mode="json")

    def shareable(self) -> dict[str, nn.Parameter]:
        """Parameters only, so the site's statistics, which are buffers, are never among them."""
        own = {f"decoder.{name}": p for name, p in self.trainable().items() if not name.startswith("shared.")}
        return dict(self.shared.named_parameters()) | own

    def row_names(self) -> dict[str, Sequence[str]]:
        lacking = [word for word in self.spec.concepts if self.vocabulary.find(word) is None]
        return {"embedding": [*self.vocabulary.words, *lacking]}

    def statistics(self) -> dict[str, Tensor]:
        return {name: self.get_buffer(name) for name in ("feature_mean", "feature_scale", "usual_scores")}

    def load_best(self, weights: Arrays) -> None:
        """The predictor has no part in a round's validation score, so the latest one stays."""
        latest = {name: array for name, array in self.weights().items() if name.startswith("shared.predictor.")}
        self.load_weights(weights | latest)

    def calibrate(self, validate: Callable[[], float]) -> dict[str, float]:
        """Try each weight for the predictor. On a tie the smallest wins, as it changes the decoder's words least."""
        if self.shared.predictor is None:
            return {}

        def score_with(weight: float) -> float:
            self.predictor_weight.fill_(weight)
            return validate()

        chosen = max(PREDICTOR_WEIGHTS, key=score_with)
        self.predictor_weight.fill_(chosen)
        return {"predictor_weight": chosen}

    @torch.no_grad()
    def start_from(self, text_vectors: Tensor | None, features: Tensor, outputs: Iterable[str]) -> None:
        """Set the public word vectors, and the site's statistics from some training images and captions or answers."""
        width, related, weight = self.spec.settings.width, self.row_concepts, self.embedding
        public = public_vectors(self.spec.concepts, text_vectors, width)
        meanings = public_meanings(self.spec.concepts, text_vectors, width)
        if self.shared.adapter is not None:
            self.shared.adapter.meanings.copy_(meanings)
        if self.shared.predictor is not None:
            used = [concept for text in outputs for concept in self.concepts_said(text)]
            self.shared.predictor.start_from(meanings, torch.tensor(used, dtype=torch.long))
        weight[: len(self.vocabulary)] = seeded_vectors(self.vocabulary.words, width)
        inflected = (related < len(public)).nonzero()[:, 0]
        weight[inflected] = 0.8 * public[related[inflected]] + 0.6 * weight[inflected]
        weight[self.concept_rows] = public
        features = features[..., : self.spec.shape.feature_width]
        for row, part in enumerate((features[:, 0], features[:, 1:].flatten(0, 1))):
            variance, self.feature_mean[row] = torch.var_mean(part, dim=0, correction=0)
            self.feature_scale[row] = (variance + 0.1 * variance.mean() + 1e-6).rsqrt()
        if isinstance(self.shared.detector, ZeroShotDetector) and text_vectors is not None:
            self.shared.detector.text_vectors.copy_(text_vectors)
            self.usual_scores.copy_(_standardised(self.shared.detector(features[:, 0])).mean(0))

    def concepts_of(self, texts: Sequence[str]) -> Tensor:
        """For each text, its last concept's column in `Encoded.evidence`."""
        none = [len(self.spec.concepts)]
        return torch.tensor([(self.concept_index.find_all(text) or none)[-1] for text in texts])

    def concepts_said(self, output: str) -> list[int]:
        """Those of a caption or an answer, as the predictor counts them."""
        return self.concept_index.find_all(output)

    def encode(self, features: Tensor) -> Encoded:
        """features: (B, 1 + cells, F), as cached."""
        regions = None if self.spec.labels is None else features[:, 1:, BOX.start :].float()
        vectors: Tensor = self.embedding
        if self.shared.adapter is not None:
            vectors = vectors + self.shared.adapter().index_select(0, self.row_concepts)
        scaled = self.standardise(features)
        if self.shared.detector is None:
            return Encoded(self.shared.aimnet(scaled, None), vectors, regions)
        scores, evidence = self.detect(features, scaled)
        # Some words score high on any image, and some are simply common: take off half of the usual score.
        ranking = (evidence[:, :-1] + self.usual_scores / 2).argsort(dim=1, descending=True, stable=True)
        top = ranking[:, torch.arange(REGIONS, device=ranking.device) % ranking.shape[1]]  # a short list repeats
        memory = self.shared.aimnet(scaled, look_up(self.concept_rows[top], vectors))
        return Encoded(memory, vectors, regions, scores, evidence, top, scaled[:, 0])

    def standardise(self, features: Tensor) -> Tensor:
        scaled = features[..., : self.spec.shape.feature_width].to(torch.float32, copy=True)  # all but a label
        for row, part in enumerate((slice(1), slice(1, None))):
            scaled[:, part].sub_(self.feature_mean[row]).mul_(self.feature_scale[row])
        return scaled

    def detect(self, features: Tensor, scaled: Tensor) -> tuple[Tensor, Tensor]:
        """`Encoded.scores` and `Encoded.evidence`."""
        assert self.shared.detector is not None
        scores = self.shared.detector(features[:, 0].float() if self.spec.shape.zero_shot else scaled[:, 1:])
        return scores, F.pad(_standardised(scores.detach()) - self.usual_scores, (0, 1))

    def loss(self, features: Tensor, groups: Groups) -> Tensor:
        encoded = self.encode(features)
        loss = self.decoder_loss(encoded, groups)
        if encoded.scores is not None and isinstance(self.shared.detector, MultipleInstanceDetector):
            present = torch.zeros_like(encoded.scores)
            for image, group in enumerate(groups):
                text = " ".join(self.describing_text(sample) for sample in group)
                present[image, self.concept_index.find_all(text)] = 1
            missed = F.binary_cross_entropy_with_logits(encoded.scores, present, reduction="sum")
            loss = loss + missed / present.sum().clamp(min=1)
        return loss

    def top_concepts(self, features: Tensor) -> list[list[str]]:
        top = self.encode(features).top
        rows = [[]] * len(features) if top is None else top.tolist()
        return [[self.spec.concepts[i] for i in dict.fromkeys(row)] for row in rows]

    def explain(self, features: Tensor, predictions: Sequence[str]) -> list[Explanation]:
        return [Explanation(concepts) for concepts in self.top_concepts(features)]

    def look(self, picture: Image, features: Tensor, said: Sample) -> Image:
        return spotlight(picture, features, self.spec, lambda seen: self.decoder_loss(self.encode(seen), [[said]]))

    @abstractmethod
    def describing_text(self, sample: Sample) -> str:
        """The part of a sample that names what is in its image."""

    @abstractmethod
    def decoder_loss(self, encoded: Encoded, groups: Groups) -> Tensor: ...


def _standardised(scores: Tensor) -> Tensor:
    return F.layer_norm(scores, scores.shape[-1:], eps=1e-12)
