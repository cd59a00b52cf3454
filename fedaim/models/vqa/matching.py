"""An answerer with no weight that belongs to a word: it reads questions and answers through a public text encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.blocks import zeroed
from fedaim.aimnet.dropout import Dropout
from fedaim.aimnet.shared import SharedEncoder
from fedaim.data.words import split_words
from fedaim.models.encoded import Encoded
from fedaim.models.spec import ModelSpec
from fedaim.models.text.encoder import TEXT_SCALE, open_text_encoder
from fedaim.models.vqa.answerer import Answerer
from fedaim.models.vqa.layers import answer_dropout
from fedaim.settings.model import ModelSettings

MAX_ANSWERS = 10_000
DECODER_RATE = 2  # of training.learning_rate


class MatchingDecoder(nn.Module):
    """The question chooses where to look, and then scales and shifts what is seen."""

    def __init__(self, settings: ModelSettings, feature_width: int, text_width: int) -> None:
        super().__init__()
        width = settings.width
        self.question = nn.Sequential(Dropout(settings.dropout), nn.Linear(text_width, width), nn.GELU())
        self.query = zeroed(nn.Linear(width, width))
        self.whole = nn.Sequential(Dropout(settings.dropout), nn.Linear(feature_width, width))
        self.regions = nn.Linear(width, width, bias=False)
        self.norm = nn.LayerNorm(width)
        self.scale_and_shift = nn.Linear(width, 2 * width)
        self.dropout = answer_dropout(settings)
        self.answer = nn.Linear(2 * width, text_width)

    def forward(self, encoded: Encoded, images: Tensor, question: Tensor) -> Tensor:
        """question (N, width), about images (N,) > a vector like its answer's, (N, text width)"""
        memory = encoded.memory.index_select(0, images)
        relevance = self.query(question)[:, None] @ memory.mT * memory.shape[-1] ** -0.5
        attended = (relevance.softmax(-1) @ memory)[:, 0]
        image = self.norm(self.whole(encoded.whole).index_select(0, images) + self.regions(attended))
        scale, shift = self.scale_and_shift(question).chunk(2, dim=-1)
        joint = self.dropout(F.gelu(image * (1 + scale) + shift))
        return self.answer(torch.cat([joint, question], dim=-1))


class MatchingAnswerer(Answerer):
    answer_vectors: Tensor
    decoder: MatchingDecoder
    at_home = ("embedding", "home_")  # the embedding holds the concepts' public vectors, which every site has
    decodes_concepts = False
    image_noise = 1.0
    regions_per_step = 6

    def __init__(self, spec: ModelSpec, shared: SharedEncoder) -> None:
        assert spec.text_encoder
        encoder = open_text_encoder(spec.text_encoder, spec.own_pooling)
        super().__init__(spec, shared, MatchingDecoder(spec.settings, spec.shape.feature_width, encoder.width))
        self.text_encoder, self._question_words = encoder, frozenset(spec.question_words)
        self.embedding.requires_grad_(False)
        self.register_buffer("answer_vectors", torch.zeros(len(spec.answers), encoder.width))

    def rate_of(self, parameter: str) -> float:
        return 1 if parameter.startswith(("shared.", "home_")) else DECODER_RATE

    def logits(self, encoded: Encoded, questions: Sequence[Sequence[str]]) -> Tensor:
        device, texts = encoded.memory.device, [text for group in questions for text in group]
        images = torch.tensor([image for image, group in enumerate(questions) for _ in group], device=device)
        question = self.decoder.question(TEXT_SCALE * self.text_encoder.embed(texts).to(device))
        if encoded.evidence is None:
            return (self.decoder(encoded, images, question) @ self.answer_vectors.T).float()
        evidence = encoded.evidence.index_select(0, images)
        question = question + evidence.gather(1, self.concepts_of(texts).to(device)[:, None]) * self.seen
        logits = self.decoder(encoded, images, question) @ self.answer_vectors.T
        return (logits + (0.5 + self.evidence_gate(question)) * evidence[:, self.answer_concepts]).float()

    def question_vectors(self, questions: Sequence[str]) -> Tensor:
        return self.text_encoder.embed(questions)

    def doubts(self, question: str) -> list[str]:
        if self._question_words.intersection(split_words(question.casefold())):
            return []
        return [f"This model was trained on no word of the question {question!r:.80}, so its answer is a guess."]
