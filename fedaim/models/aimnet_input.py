"""A site's way from cached features to aimNet's output: its statistics, the concepts and their vectors."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.concept_map import ConceptMap
from fedaim.aimnet.concepts import (
    MultipleInstanceDetector,
    ZeroShotDetector,
    public_vectors,
    seeded_vectors,
)
from fedaim.aimnet.map_learning import MapTeacher
from fedaim.aimnet.shared import SharedEncoder
from fedaim.features.batches import Batches
from fedaim.features.regions import BOX
from fedaim.features.seen import Seen
from fedaim.models.encoded import Encoded, look_up
from fedaim.models.listed_words import ListedWords
from fedaim.models.released.advice import Advice, convert
from fedaim.models.spec import ModelSpec
from fedaim.models.text.subwords import SubwordVocabulary
from fedaim.models.vocabulary import ConceptIndex, Vocabulary
from fedaim.settings.model import REGIONS

# A zero-shot concept is noticed this far above its usual score, in deviations, and at this share of the best one.
CLEAR_EVIDENCE, NEAR_THE_BEST = 1.0, 0.6


class AimNetInput(nn.Module):
    feature_mean: Tensor
    feature_scale: Tensor
    usual_scores: Tensor
    concept_rows: Tensor
    row_concepts: Tensor
    map_weight: Tensor
    _remembered: dict[tuple[str, ...], Encoded] | None = None
    decodes_concepts = True  # whether the decoder needs the vectors of concepts that are not in its vocabulary
    # Added in training to the standardised features, so that a small site does not learn its images by heart.
    image_noise = 0.0
    regions_per_step = REGIONS  # a training step sees so many, drawn anew each time, and as many concepts

    def __init__(self, spec: ModelSpec, shared: SharedEncoder) -> None:
        super().__init__()
        self.spec, self.shared = spec, shared
        self.vocabulary, self.concept_index = vocabulary_of(spec), ConceptIndex(spec.concepts)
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
        self.listed = ListedWords(spec.concepts, spec.shape.feature_width)
        if shared.concept_map:
            self.register_buffer("map_weight", torch.zeros(()))  # how far the map sways the outputs; 0 while training
        self.advice: Advice | None = None  # only in a model of an earlier release
        self.register_load_state_dict_pre_hook(convert)

    @property
    def trusted_map(self) -> ConceptMap | None:
        return self.shared.concept_map if self.shared.concept_map and self.map_weight else None

    def row_names(self) -> dict[str, Sequence[str]]:
        lacking = [word for word in self.spec.concepts if self.vocabulary.find(word) is None]
        return rows_apart("embedding", [*self.vocabulary.words, *lacking], self.spec.home_words)

    def statistics(self) -> dict[str, Tensor]:
        return {name: self.get_buffer(name) for name in ("feature_mean", "feature_scale", "usual_scores")}

    @torch.no_grad()
    def start_from(self, text_vectors: Tensor | None, features: Tensor) -> None:
        """Set the public word vectors, and the site's statistics from some training images."""
        width, related, weight = (
            self.spec.settings.width,
            self.row_concepts,
            joined(self.embedding, self.home_embedding),
        )
        public = public_vectors(self.spec.concepts, text_vectors, width)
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

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """While no weight changes, a batch of validation is encoded only once."""
        self._remembered = {}
        try:
            yield
        finally:
            self._remembered = None

    def encode(self, seen: Seen, every_region: bool = False, hidden: Tensor | None = None) -> Encoded:
        """hidden: (B,), for each image a concept that is to score no more than usual."""
        if self._remembered is None or not seen.keys or hidden is not None:
            return self._encode(seen, every_region, hidden)
        if seen.keys not in self._remembered:
            self._remembered[seen.keys] = self._encode(seen, every_region, None)
        return self._remembered[seen.keys]

    def _encode(self, seen: Seen, every_region: bool, hidden: Tensor | None) -> Encoded:
        regions = None if self.spec.labels is None else seen.middle_frame()[:, 1:, BOX.start :].float()
        rows = len(self.row_concepts) if self.decodes_concepts else len(self.vocabulary)
        vectors = self.vectors_of(torch.arange(rows, device=seen.device))
        images, features = self.listed.images(seen), seen.mean_frame()
        scaled = self.standardise(features)
        # In the pixels of a clip, what moves is in few regions, and noise would drown it.
        is_disturbed = self.training and not (self.spec.on_pixels and not seen.is_still)
        if is_disturbed and self.image_noise:
            scaled[:, :1] += self.image_noise * torch.randn_like(scaled[:, :1])
            scaled[:, 1:] += self.image_noise * torch.randn_like(scaled[:, :1])  # the cells move together
        # Every frame gets the same noise, which leaves the changes between them clear.
        frames = scaled[:, None]
        if not seen.is_still:
            frames = self.standardise(seen.frames) + (scaled - self.standardise(features))[:, None]
        kept = None
        if is_disturbed and self.regions_per_step < REGIONS and not every_region:
            kept = torch.randperm(REGIONS)[: self.regions_per_step].to(features.device)
        if self.shared.detector is None:
            memory = self.shared.aimnet(frames, seen.lengths, None, kept)
            return Encoded(memory, vectors, regions, images, whole=scaled[:, 0])
        scores, evidence = self.detect(features, scaled)
        evidence = evidence if hidden is None else evidence.scatter(1, hidden[:, None], 0)
        # Some words score high on any image, and some are simply common: take off half of the usual score.
        ranking = (evidence[:, :-1] + self.usual_scores / 2).argsort(dim=1, descending=True, stable=True)
        top = ranking[:, torch.arange(REGIONS, device=ranking.device) % ranking.shape[1]]  # a short list repeats
        used, places = self.concept_rows[top if kept is None else top[:, kept]].unique(return_inverse=True)
        memory = self.shared.aimnet(frames, seen.lengths, look_up(places, self.vectors_of(used)), kept)
        return Encoded(memory, vectors, regions, images, scores, evidence, top, scaled[:, 0])

    def vectors_of(self, rows: Tensor) -> Tensor:
        """Rows of the table of words and concepts."""
        return joined(self.embedding, self.home_embedding).index_select(0, rows)

    def map_teacher(self, train: Batches) -> MapTeacher | None:
        if (concept_map := self.shared.concept_map) is None:
            return None
        return MapTeacher(concept_map, self.listed.examples(train), len(train))

    def standardise(self, features: Tensor) -> Tensor:
        scaled = features[..., : self.spec.shape.feature_width].to(torch.float32, copy=True)  # all but a label
        for row, part in enumerate((slice(1), slice(1, None))):
            scaled[..., part, :].sub_(self.feature_mean[row]).mul_(self.feature_scale[row])
        return scaled

    def detect(self, features: Tensor, scaled: Tensor) -> tuple[Tensor, Tensor]:
        """`Encoded.scores` and `Encoded.evidence`."""
        assert self.shared.detector is not None
        scores = self.shared.detector(features[:, 0].float() if self.spec.shape.zero_shot else scaled[:, 1:])
        return scores, F.pad(_standardised(scores.detach()) - self.usual_scores, (0, 1))

    def detector_loss(self, encoded: Encoded, texts: Iterable[str]) -> Tensor | float:
        """`texts` name what is in each image. Only a detector that is trained has a loss."""
        if encoded.scores is None or not isinstance(self.shared.detector, MultipleInstanceDetector):
            return 0.0
        present = torch.zeros_like(encoded.scores)
        for image, text in enumerate(texts):
            present[image, self.concept_index.find_all(text)] = 1
        missed = F.binary_cross_entropy_with_logits(encoded.scores, present, reduction="sum")
        return missed / present.sum().clamp(min=1)

    def noticed(self, seen: Seen) -> list[list[str]]:
        """The concepts that the detector finds in each image, the clearest first. There may be none."""
        encoded = self.encode(seen)
        if encoded.scores is None or encoded.evidence is None:
            return [[] for _ in range(len(seen))]
        scores, bar = encoded.scores, torch.zeros(len(seen))  # a trained detector gives log-odds
        if self.spec.shape.zero_shot:
            scores = encoded.evidence[:, :-1]
            bar = (NEAR_THE_BEST * scores.amax(1)).clamp(min=CLEAR_EVIDENCE)
        return [
            [self.spec.concepts[i] for i in row.argsort(descending=True, stable=True)[: int((row > least).sum())]]
            for row, least in zip(scores.cpu(), bar.cpu(), strict=True)
        ]


def vocabulary_of(spec: ModelSpec) -> Vocabulary:
    return SubwordVocabulary(spec.words, spec.as_written) if spec.decoder == "subword" else Vocabulary(spec.words)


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
