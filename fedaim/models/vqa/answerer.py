"""A VQA site's model: aimNet, a decoder, and a choice among the site's answers."""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.blocks import zeroed
from fedaim.aimnet.shared import SharedEncoder
from fedaim.data.samples import Sample
from fedaim.errors import FedaimError
from fedaim.features.batches import Groups
from fedaim.features.frames import mean_frame
from fedaim.models.blending import blend, choose_weight
from fedaim.models.encoded import Encoded
from fedaim.models.on_aimnet import AimNetModel
from fedaim.models.seam import Loss
from fedaim.models.spec import ModelSpec
from fedaim.models.text.encoder import open_text_encoder
from fedaim.models.texts import some_of
from fedaim.models.vqa.second_opinion import SECOND_OPINION_WEIGHTS, SecondOpinion, premises_and_clues
from fedaim.storage.checkpoints import State

QUESTIONS_PER_STEP = 8  # of one image
OPINION = "home_opinion."
AS_IN_CAPTIONS = {"1": "one", "2": "two", "3": "three", "4": "four", "5": "five", "6": "six"}


class Answerer(AimNetModel):
    answer_concepts: Tensor
    predicted_columns: Tensor
    beside_rounds = (*AimNetModel.beside_rounds, OPINION)

    def __init__(self, spec: ModelSpec, shared: SharedEncoder, decoder: nn.Module) -> None:
        super().__init__(spec, shared)
        width = spec.settings.width
        self._answer_ids = {answer.casefold(): i for i, answer in enumerate(spec.answers)}
        self.decoder = decoder
        self.add_module("trust", zeroed(nn.Linear(width, 1)))
        # Tells the decoder whether the question names something that the image shows.
        self.seen = nn.Parameter(0.3 * torch.randn(width))
        self.register_buffer("answer_concepts", self.concepts_of(spec.answers), persistent=False)
        columns = [(self.concepts_said(answer) or [len(spec.concepts)])[0] for answer in spec.answers]
        self.register_buffer("predicted_columns", torch.tensor(columns), persistent=False)
        self.home_opinion: SecondOpinion | None = None
        if spec.second_opinion:
            with torch.random.fork_rng(devices=[]):  # the rest of the model starts the same with it and without
                self.home_opinion = SecondOpinion(width, open_text_encoder(spec.second_opinion), len(spec.answers))

    @property
    def evidence_gate(self) -> nn.Module:
        """How far an answer leans on the concept scores: more for "what" than "is it". Files call it "trust"."""
        return self.get_submodule("trust")

    def concepts_said(self, output: str) -> list[int]:
        return super().concepts_said(AS_IN_CAPTIONS.get(output, output))[-1:]

    def describing_text(self, sample: Sample) -> str:
        denied = all(answer.lower() in ("no", "0") for answer in sample.references)
        return "" if denied else " ".join((sample.question, *sample.references))

    @abstractmethod
    def logits(self, encoded: Encoded, questions: Sequence[Sequence[str]]) -> Tensor:
        """One row for each question of each image, in order, and a column for each answer."""

    def log_probs(self, encoded: Encoded, questions: Sequence[Sequence[str]]) -> Tensor:
        """`logits`, swayed by the second opinion, or else by what captions would say near the question's concepts."""
        own, predictor = self.logits(encoded, questions).log_softmax(-1), self.shared.predictor
        if self.home_opinion is not None and self.home_opinion.weight:
            assert encoded.whole is not None and encoded.evidence is not None
            second = self.second_logits(encoded.whole, encoded.evidence, questions)
            return own.lerp(second, self.home_opinion.weight).log_softmax(-1)
        if predictor is None or not self.predictor_weight:
            return own
        images = torch.tensor([image for image, texts in enumerate(questions) for _ in texts], device=own.device)
        nearby = predictor.padded([self.concept_index.find_all(text)[::-1] for texts in questions for text in texts])
        predicted = predictor(encoded.whole, encoded.evidence, images, nearby, torch.ones_like(images).bool())
        # The predictor does not know what is asked, so the decoder keeps its full say.
        return blend(own, self.predicted_columns, predicted, 1, float(self.predictor_weight))

    def decoder_loss(self, encoded: Encoded, groups: Groups) -> Tensor:
        groups = [some_of(group, QUESTIONS_PER_STEP) for group in groups]
        return self._answer_loss(self.logits(encoded, _questions_of(groups)), groups)

    def _answer_loss(self, logits: Tensor, groups: Groups) -> Tensor:
        # Soft targets: the VQA accuracy that each answer would earn.
        targets = torch.zeros(logits.shape)
        for row, sample in enumerate(sample for group in groups for sample in group):
            for answer, votes in Counter(text.casefold() for text in sample.references).items():
                if answer in self._answer_ids:
                    targets[row, self._answer_ids[answer]] = min(1, votes / min(3, len(sample.references)))
        return F.cross_entropy(logits, targets.to(logits.device))

    def second_logits(self, whole: Tensor, evidence: Tensor, questions: Sequence[Sequence[str]]) -> Tensor:
        assert self.home_opinion is not None
        images = [image for image, group in enumerate(questions) for _ in group]
        texts = [text for group in questions for text in group]
        named = [self.concept_index.find_all(text) for text in texts]
        premises, clues = premises_and_clues(self.shared.predictor, whole[images], evidence[images], named)
        return self.home_opinion(texts, premises, clues[..., self.predicted_columns])

    def side_losses(self) -> Sequence[Loss]:
        """In steps of its own, so that the second opinion does not change how the rest of the model trains."""
        return () if self.home_opinion is None else (self._second_loss,)

    def _second_loss(self, features: Tensor, groups: Groups) -> Tensor:
        groups, whole = [some_of(group, QUESTIONS_PER_STEP) for group in groups], mean_frame(features)[:, :1]
        scaled = self.standardise(whole)
        _, evidence = self.detect(whole, scaled)
        return self._answer_loss(self.second_logits(scaled[:, 0], evidence, _questions_of(groups)), groups)

    def calibrate(self, validate: Callable[[], float]) -> dict[str, float]:
        """A second opinion consults the predictor for the whole model."""
        if self.home_opinion is None:
            return super().calibrate(validate)
        return {"second_opinion": choose_weight(self.home_opinion.weight, SECOND_OPINION_WEIGHTS, validate)}

    def restore(self, state: State) -> None:
        """The text encoder may have come or gone since the run began. A late second opinion starts untrained."""
        untrained = {name: array for name, array in self.weights().items() if name.startswith(OPINION)}
        if not untrained and any(name.startswith(OPINION) for name in state.arrays):
            raise FedaimError(
                "features.text_encoder: this run began with a text encoder that cannot be found now. "
                "Put it back, or bring it with `fedaim fetch-models`."
            )
        self.load_weights(untrained | state.arrays)

    def predict(self, features: Tensor, groups: Groups, quick: bool = False) -> list[str]:
        log_probs = self.log_probs(self.encode(features), _questions_of(groups))
        return [self.spec.answers[i] for i in log_probs.argmax(-1).tolist()]

    def rank_answers(self, features: Tensor, questions: Sequence[str], top: int) -> list[dict[str, float]]:
        every = self.log_probs(self.encode(features), [questions] * len(features)).exp()
        chances, order = (part[:, :top].tolist() for part in every.sort(descending=True, stable=True))
        return [
            {self.spec.answers[answer]: chance for answer, chance in zip(answers, row, strict=True)}
            for answers, row in zip(order, chances, strict=True)
        ]


def _questions_of(groups: Groups) -> list[list[str]]:
    return [[sample.question for sample in group] for group in groups]


def frequent_answers(samples: Iterable[Sample]) -> list[str]:
    """Commonest first, each in its commonest letter case."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for answer, count in Counter(answer for sample in samples for answer in sample.references).items():
        spellings[answer.casefold()][answer] = count
    ranked = sorted(spellings.values(), key=Counter.total, reverse=True)
    return [counts.most_common(1)[0][0] for counts in ranked]
