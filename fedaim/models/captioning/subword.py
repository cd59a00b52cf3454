"""A captioner that writes in a public vocabulary of subwords, so that its decoder has no weight for any word."""

from torch import Tensor
from torch.nn import functional as F

from fedaim.aimnet.concepts import projected
from fedaim.aimnet.shared import SharedEncoder
from fedaim.models.captioning.captioner import Captioner
from fedaim.models.captioning.spatial import SpatialDecoder
from fedaim.models.spec import ModelSpec
from fedaim.models.text.encoder import TextEncoder
from fedaim.models.text.subwords import SubwordVocabulary

DECODER_RATE = 2  # of training.learning_rate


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

    def rate_of(self, parameter: str) -> float:
        return DECODER_RATE if parameter.startswith(("decoder.", "trust.")) else 1

    def first_word_vectors(self) -> Tensor:
        """Subwords of like meaning start near each other. The seeded part keeps any two apart."""
        seeded = super().first_word_vectors()
        meanings = self.text_encoder.subword_vectors(self.vocabulary.words) if self.text_encoder else None
        return seeded if meanings is None else F.normalize(projected(meanings, seeded.shape[1]) + seeded, dim=-1)
