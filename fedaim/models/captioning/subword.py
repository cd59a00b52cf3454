"""A captioner that writes in a public vocabulary of subwords, so that its decoder has no weight for any word."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional as F

from fedaim.aimnet.concepts import projected
from fedaim.aimnet.shared import SharedEncoder
from fedaim.features.batches import Batches, Groups
from fedaim.models.captioning.captioner import Captioner
from fedaim.models.captioning.phrasebook import Phrasebook
from fedaim.models.captioning.spatial import SpatialDecoder
from fedaim.models.spec import ModelSpec
from fedaim.models.text.encoder import TextEncoder
from fedaim.models.text.subwords import SubwordVocabulary

DECODER_RATE = 2  # of training.learning_rate
# The share of the decoder's own caption, and the concept map's weight. On a tie the first wins.
CHOICES = [(share, weight) for share in (1.0, 0.12, 0.0) for weight in (0.0, 0.7)]


class SubwordCaptioner(Captioner):
    """It scores only the subwords that its site uses, by vectors that every site derives alike."""

    at_home = ("embedding", "word_bias")
    vocabulary_kind = SubwordVocabulary
    text_encoder: TextEncoder | None = None  # needed only to start from
    decodes_concepts = False
    regions_per_step = 4
    captions_per_step = 2

    def __init__(self, spec: ModelSpec, shared: SharedEncoder) -> None:
        super().__init__(spec, shared, SpatialDecoder(spec.settings))
        self.embedding.requires_grad_(False)
        self.phrasebook = None
        if spec.phrases and shared.concept_map:
            self.phrasebook = Phrasebook(spec.phrases, self.listed, shared.concept_map)

    def calibrate(self, train: Batches, validate: Callable[[], float]) -> float | None:
        """With a phrasebook, the site also chooses between that and its decoder."""
        book, concept_map = self.phrasebook, self.shared.concept_map
        if book is None or concept_map is None:
            return super().calibrate(train, validate)
        book.fit(train, concept_map)

        def score_with(choice: tuple[float, float]) -> float:
            book.writers_share.fill_(choice[0])
            self.map_weight.fill_(choice[1])
            return validate()

        choices = [choice for choice in CHOICES if len(concept_map.columns) or not choice[1]]
        share, weight = max(choices, key=score_with)
        book.writers_share.fill_(share)
        self.map_weight.fill_(weight)
        return weight

    def predict(self, features: Tensor, groups: Groups, quick: bool = False) -> list[str]:
        written, book, concept_map = super().predict(features, groups, quick), self.phrasebook, self.shared.concept_map
        if book is None or concept_map is None or book.writers_share == 1:
            return written
        return book.choose(self.listed.images(features), written, concept_map, self.map_weight)

    def rate_of(self, parameter: str) -> float:
        return DECODER_RATE if parameter.startswith(("decoder.", "trust.")) else 1

    def first_word_vectors(self) -> Tensor:
        """Subwords of like meaning start near each other. The seeded part keeps any two apart."""
        seeded = super().first_word_vectors()
        meanings = self.text_encoder.subword_vectors(self.vocabulary.words) if self.text_encoder else None
        return seeded if meanings is None else F.normalize(projected(meanings, seeded.shape[1]) + seeded, dim=-1)
