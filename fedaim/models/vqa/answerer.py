"""The default answerer, from top to bottom. The paper's answerers are built on its second part.

1. `MatchingDecoder` makes a vector of an image and a question.
2. `Answerer` chooses among the site's answers, and trains on soft targets. The concept map sways the choice.
3. `MatchingAnswerer` scores each answer by its public vector, so that no weight belongs to a word.
"""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.blocks import zeroed
from fedaim.aimnet.dropout import Dropout
from fedaim.aimnet.shared import SharedEncoder
from fedaim.data.samples import Sample
from fedaim.data.words import split_words
from fedaim.features.batches import Groups
from fedaim.features.seen import Seen
from fedaim.models.encoded import Encoded
from fedaim.models.listed_words import swayed
from fedaim.models.on_aimnet import AimNetModel
from fedaim.models.spec import ModelSpec
from fedaim.models.text.encoder import TEXT_SCALE, open_text_encoder
from fedaim.models.texts import some_of
from fedaim.models.vqa.layers import answer_dropout
from fedaim.settings.model import ModelSettings

SOFTENING = 1.75  # a small site's decoder is far too sure, so its temperature grows with the map's weight
QUESTIONS_PER_STEP = 8  # of one image
MAX_ANSWERS = 10_000
DECODER_RATE = 2  # of training.learning_rate, unless it is averaged: the sites would drift apart within a round
LARGE_SITE_DECAY = 1.0  # or its many steps learn the images by heart. Small sites gained nothing from it
MOST_NAMED = 6  # of a question's concepts, from its end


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


class NamedConcepts(nn.Module):
    """The concepts that a question names. "What is the dog eating?" rules its own out; "Cat or dog?" asks for one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.shown = nn.Parameter(0.3 * torch.randn(3, width))
        self.repeat = nn.Linear(width, 1)

    def forward(self, question: Tensor, named: Tensor, evidence: Tensor, answers: Tensor) -> tuple[Tensor, Tensor]:
        """named (N, MOST_NAMED) and answers (A,) are columns of evidence > the question, and (N, A) logits to add"""
        is_real, scores = named < evidence.shape[1] - 1, evidence.gather(1, named)
        summary = scores.amax(1), scores.amin(1), scores.sum(1) / is_real.sum(1).clamp(min=1)
        question = question + torch.stack(summary, dim=1) @ self.shown
        is_named = torch.zeros_like(evidence, dtype=torch.bool).scatter_(1, named, is_real)
        return question, self.repeat(question) * is_named[:, answers]


class Answerer(AimNetModel):
    answer_concepts: Tensor

    def __init__(self, spec: ModelSpec, shared: SharedEncoder, decoder: nn.Module) -> None:
        super().__init__(spec, shared)
        width = spec.settings.width
        self._answer_ids = {answer.casefold(): i for i, answer in enumerate(spec.answers)}
        self.decoder = decoder
        self.add_module("trust", zeroed(nn.Linear(width, 1)))
        # Tells the decoder whether the question names something that the image shows.
        self.seen = nn.Parameter(0.3 * torch.randn(width))
        self.register_buffer("answer_concepts", self.concepts_of(spec.answers), persistent=False)

    @property
    def evidence_gate(self) -> nn.Module:
        """How far an answer leans on the concept scores: more for "what" than "is it". Files call it "trust"."""
        return self.get_submodule("trust")

    def describing_text(self, sample: Sample) -> str:
        denied = all(answer.lower() in ("no", "0") for answer in sample.references)
        return "" if denied else " ".join((sample.question, *sample.references))

    @cached_property
    def _answer_shares(self) -> Tensor:
        return self.listed.shares([[answer] for answer in self.spec.answers])

    @abstractmethod
    def logits(self, encoded: Encoded, questions: Sequence[Sequence[str]]) -> Tensor:
        """One row for each question of each image, in order, and a column for each answer."""

    def log_probs(self, encoded: Encoded, questions: Sequence[Sequence[str]]) -> Tensor:
        """`logits`, swayed by the concept map."""
        own = self.logits(encoded, questions).log_softmax(-1)
        if concept_map := self.trusted_map:
            images = encoded.images[[image for image, texts in enumerate(questions) for _ in texts]]
            predicted = self.listed.predict(concept_map, images, [text for texts in questions for text in texts])
            own = (own / (1 + SOFTENING * self.map_weight)).log_softmax(-1)
            return swayed(own, self._answer_shares.to(own.device)[:, concept_map.columns], predicted, self.map_weight)
        return self.advice.on_answers(own, encoded, questions) if self.advice else own

    def decoder_loss(self, encoded: Encoded, groups: Groups) -> Tensor:
        groups = [some_of(group, QUESTIONS_PER_STEP) for group in groups]
        logits = self.logits(encoded, _questions_of(groups))
        # Soft targets: the VQA accuracy that each answer would earn.
        targets = torch.zeros(logits.shape)
        for row, sample in enumerate(sample for group in groups for sample in group):
            for answer, votes in Counter(text.casefold() for text in sample.references).items():
                if answer in self._answer_ids:
                    targets[row, self._answer_ids[answer]] = min(1, votes / min(3, len(sample.references)))
        return F.cross_entropy(logits, targets.to(logits.device))

    def predict(self, seen: Seen, groups: Groups, quick: bool = False) -> list[str]:
        log_probs = self.log_probs(self.encode(seen), _questions_of(groups))
        return [self.spec.answers[i] for i in log_probs.argmax(-1).tolist()]

    def surprises(self, encoded: Encoded, said: Sample) -> list[float]:
        every = self.log_probs(encoded, [[said.question]] * len(encoded.memory))
        answer = self._answer_ids.get(said.references[0].casefold())
        return [0.0] * len(every) if answer is None else (-every[:, answer]).tolist()

    def rank(self, seen: Seen, groups: Groups, top: int) -> list[dict[str, float]]:
        every = self.log_probs(self.encode(seen), _questions_of(groups)).exp()
        chances, order = (part[:, :top].tolist() for part in every.sort(descending=True, stable=True))
        return [
            {self.spec.answers[answer]: chance for answer, chance in zip(answers, row, strict=True)}
            for answers, row in zip(order, chances, strict=True)
        ]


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
        self.home_named = NamedConcepts(spec.settings.width) if spec.of_large_site else None
        if spec.of_large_site:
            self.weight_decay = LARGE_SITE_DECAY

    def rate_of(self, parameter: str) -> float:
        return 1 if self.spec.is_shared or parameter.startswith("shared.") else DECODER_RATE

    def logits(self, encoded: Encoded, questions: Sequence[Sequence[str]]) -> Tensor:
        device, texts = encoded.memory.device, [text for group in questions for text in group]
        images = torch.tensor([image for image, group in enumerate(questions) for _ in group], device=device)
        question = self.decoder.question(TEXT_SCALE * self.text_encoder.embed(texts).to(device))
        if encoded.evidence is None:
            return (self.decoder(encoded, images, question) @ self.answer_vectors.T).float()
        evidence = encoded.evidence.index_select(0, images)
        question = question + evidence.gather(1, self.concepts_of(texts).to(device)[:, None]) * self.seen
        repeats: Tensor | float = 0.0
        if self.home_named is not None:
            question, repeats = self.home_named(question, self._named(texts).to(device), evidence, self.answer_concepts)
        logits = self.decoder(encoded, images, question) @ self.answer_vectors.T + repeats
        return (logits + (0.5 + self.evidence_gate(question)) * evidence[:, self.answer_concepts]).float()

    def _named(self, questions: Sequence[str]) -> Tensor:
        padding = [len(self.spec.concepts)] * MOST_NAMED
        return torch.tensor([(padding + self.concept_index.find_all(text))[-MOST_NAMED:] for text in questions])

    def question_vectors(self, questions: Sequence[str]) -> Tensor:
        return self.text_encoder.embed(questions)

    def doubts(self, question: str) -> list[str]:
        if self._question_words.intersection(split_words(question.casefold())):
            return []
        return [f"This model was trained on no word of the question {question!r:.80}, so its answer is a guess."]


def _questions_of(groups: Groups) -> list[list[str]]:
    return [[sample.question for sample in group] for group in groups]


def frequent_answers(samples: Iterable[Sample]) -> list[str]:
    """Commonest first, each in its commonest letter case."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for answer, count in Counter(answer for sample in samples for answer in sample.references).items():
        spellings[answer.casefold()][answer] = count
    ranked = sorted(spellings.values(), key=Counter.total, reverse=True)
    return [counts.most_common(1)[0][0] for counts in ranked]
