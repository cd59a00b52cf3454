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
    # Prefixes of the decoder's weights that belong to the site's own words. Sharing a decoder leaves them out.
    at_home: tuple[str, ...] = ("home_",)
    vocabulary_kind = Vocabulary
    decodes_concepts = True  # whether the decoder needs the vectors of concepts that are not in its vocabulary
    # Added in training to the standardised features, so that a small site does not learn its images by heart.
    image_noise = 0.0
    regions_per_step = REGIONS  # a training step sees so many, drawn anew each time, and as many concepts

    def __init__(self, spec: ModelSpec, shared: SharedEncoder) -> None:
        super().__init__()
        self.spec, self.shared = spec, shared
        self.tasks, self.input_shape = (spec.task,), spec.shape
        self.vocabulary, self.concept_index = self.vocabulary_kind(spec.words), ConceptIndex(spec.concepts)
        # One table for text and concepts: the vocabulary, then the concepts that it lacks.
        rows, size = [], len(self.vocabulary)
        for word in spec.concepts:
            row = self.vocabulary.find(word)
            rows.append(size if row is None else row)
            size += row is None
        self.embedding = nn.Parameter(torch.zeros(size - spec.home_words, spec.settings.width))
        # Public words include every concept, so the site's own words are the table's last rows.
        self.home_embedding = home_parameter(spec.home_words, spec.settings.width)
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
        others = ("shared.", *self.at_home)
        own = {f"decoder.{name}": p for name, p in self.trainable().items() if not name.startswith(others)}
        return dict(self.shared.named_parameters()) | own

    def row_names(self) -> dict[str, Sequence[str]]:
        lacking = [word for word in self.spec.concepts if self.vocabulary.find(word) is None]
        return rows_apart("embedding", [*self.vocabulary.words, *lacking], self.spec.home_words)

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
        width, related, weight = (
            self.spec.settings.width,
            self.row_concepts,
            joined(self.embedding, self.home_embedding),
        )
        public = public_vectors(self.spec.concepts, text_vectors, width)
        meanings = public_meanings(self.spec.concepts, text_vectors, width)
        if self.shared.adapter is not None:
            self.shared.adapter.meanings.copy_(meanings)
        if self.shared.predictor is not None:
            used = [concept for text in outputs for concept in self.concepts_said(text)]
            self.shared.predictor.start_from(meanings, torch.tensor(used, dtype=torch.long))
        weight[: len(self.vocabulary)] = self.first_word_vectors()
        inflected = (related < len(public)).nonzero()[:, 0]
        weight[inflected] = 0.8 * public[related[inflected]] + 0.6 * weight[inflected]
        weight[self.concept_rows] = public
        if self.home_embedding is not None:
            self.embedding[:], self.home_embedding[:] = weight.split([len(self.embedding), len(self.home_embedding)])
        features = features[..., : self.spec.shape.feature_width]
        for row, part in enumerate((features[:, 0], features[:, 1:].flatten(0, 1))):
            variance, self.feature_mean[row] = torch.var_mean(part, dim=0, correction=0)
            self.feature_scale[row] = (variance + 0.1 * variance.mean() + 1e-6).rsqrt()
        if isinstance(self.shared.detector, ZeroShotDetector) and text_vectors is not None:
            self.shared.detector.text_vectors.copy_(text_vectors)
            self.usual_scores.copy_(_standardised(self.shared.detector(features[:, 0])).mean(0))

    def first_word_vectors(self) -> Tensor:
        """Unit vectors that follow from each word alone, so that every site starts alike."""
        return seeded_vectors(self.vocabulary.words, self.spec.settings.width)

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
        rows = len(self.row_concepts) if self.decodes_concepts else len(self.vocabulary)
        vectors = self.vectors_of(torch.arange(rows, device=features.device))
        scaled = self.standardise(features)
        if self.training and self.image_noise:
            scaled[:, :1] += self.image_noise * torch.randn_like(scaled[:, :1])
            scaled[:, 1:] += self.image_noise * torch.randn_like(scaled[:, :1])  # the cells move together
        kept = None
        if self.training and self.regions_per_step < REGIONS:
            kept = torch.randperm(REGIONS)[: self.regions_per_step].to(features.device)
        if self.shared.detector is None:
            return Encoded(self.shared.aimnet(scaled, None, kept), vectors, regions, whole=scaled[:, 0])
        scores, evidence = self.detect(features, scaled)
        # Some words score high on any image, and some are simply common: take off half of the usual score.
        ranking = (evidence[:, :-1] + self.usual_scores / 2).argsort(dim=1, descending=True, stable=True)
        top = ranking[:, torch.arange(REGIONS, device=ranking.device) % ranking.shape[1]]  # a short list repeats
        used, places = self.concept_rows[top if kept is None else top[:, kept]].unique(return_inverse=True)
        memory = self.shared.aimnet(scaled, look_up(places, self.vectors_of(used)), kept)
        return Encoded(memory, vectors, regions, scores, evidence, top, scaled[:, 0])

    def vectors_of(self, rows: Tensor) -> Tensor:
        """Rows of the table of words and concepts, as the adapter has moved them."""
        vectors = joined(self.embedding, self.home_embedding).index_select(0, rows)
        return vectors if self.shared.adapter is None else vectors + self.shared.adapter(self.row_concepts[rows])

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


def home_parameter(rows: int, *shape: int) -> nn.Parameter | None:
    return nn.Parameter(torch.zeros(rows, *shape)) if rows else None


def rows_apart(parameter: str, names: Sequence[str], at_home: int) -> dict[str, Sequence[str]]:
    """What the rows of a parameter stand for, and those of its part that stays at home."""
    public = len(names) - at_home
    return {parameter: names[:public]} | ({f"home_{parameter}": names[public:]} if at_home else {})


def joined(public: Tensor, home: Tensor | None) -> Tensor:
    return public if home is None else torch.cat([public, home])


def _standardised(scores: Tensor) -> Tensor:
    return F.layer_norm(scores, scores.shape[-1:], eps=1e-12)
