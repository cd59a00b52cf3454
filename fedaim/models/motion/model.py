"""A site's model of clips: the shared motion encoder, and a reader for each of the site's tasks."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import Image
from pydantic import BaseModel
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from fedaim.aimnet.motion import MotionEncoder
from fedaim.data.samples import Sample
from fedaim.features.batches import Groups, of_task
from fedaim.features.seen import Seen
from fedaim.models.abilities import Explaining, Explanation
from fedaim.models.attention_picture import Layout, spotlight
from fedaim.models.motion.jitter import jittered
from fedaim.models.motion.readers import Answering, Moments, Writing
from fedaim.models.seam import LocalModel
from fedaim.models.text.subwords import SubwordVocabulary
from fedaim.models.texts import CAPTIONS_PER_STEP, pad_texts, some_of
from fedaim.models.vocabulary import END, PAD, START
from fedaim.models.vqa.answerer import QUESTIONS_PER_STEP
from fedaim.settings.base import Task
from fedaim.settings.model import ModelSettings

RATE = 2  # of training.learning_rate
SMOOTHING = 0.1  # of the targets


class MotionSpec(BaseModel):
    tasks: tuple[Task, ...]
    settings: ModelSettings
    grid: int
    cell_width: int
    answers: list[str]
    words: list[str]  # subwords
    usual_length: int  # of a caption
    max_length: int
    beam_size: int


class MotionModel(LocalModel, Explaining):
    def __init__(self, spec: MotionSpec) -> None:
        super().__init__()
        self.spec, self.tasks, self.vocabulary = spec, spec.tasks, SubwordVocabulary(spec.words)
        self._answer_ids = {answer.casefold(): i for i, answer in enumerate(spec.answers)}
        self.motion = MotionEncoder(spec.settings, spec.cell_width, spec.grid)  # first, so that all sites start alike
        self.answering = Answering(len(spec.answers)) if spec.answers else None
        self.writing = Writing(len(self.vocabulary), spec.usual_length) if spec.words else None

    def description(self) -> dict[str, Any]:
        return self.spec.model_dump(mode="json")

    def row_names(self) -> dict[str, Sequence[str]]:
        of_words = ("writing.embedding.weight", "writing.scores.weight", "writing.scores.bias")
        of_answers = ("answering.scores.weight", "answering.scores.bias")
        return dict.fromkeys(of_words, self.vocabulary.words) | dict.fromkeys(of_answers, self.spec.answers)

    def rate_of(self, parameter: str) -> float:
        return RATE

    def encode(self, seen: Seen) -> Moments:
        """Clips of one length go together, so that no scan ever meets padding."""
        clips = [jittered(frames[:, 1:]) if self.training else frames[:, 1:] for frames in seen.each()]
        found: dict[int, Tensor] = {}
        for length in dict.fromkeys(map(len, clips)):
            places = [place for place, clip in enumerate(clips) if len(clip) == length]
            found |= zip(places, self.motion(torch.stack([clips[place].float() for place in places])), strict=True)
        vectors = pad_sequence([found[place] for place in range(len(clips))], batch_first=True)
        counts = (seen.lengths[:, None] + 1) // 2
        return Moments(vectors, (torch.arange(vectors.shape[1], device=seen.device) + 0.5) / counts)

    def loss(self, seen: Seen, groups: Groups) -> Tensor:
        moments, losses = self.encode(seen), []
        for task, loss_of in (("vqa", self._answers_loss), ("captioning", self._captions_loss)):
            places, own = of_task(groups, task)
            losses += [loss_of(moments, places, own)] if own else []
        return torch.stack(losses).sum()

    def _answers_loss(self, moments: Moments, places: Sequence[int], groups: Groups) -> Tensor:
        pairs = [(p, s) for p, group in zip(places, groups, strict=True) for s in some_of(group, QUESTIONS_PER_STEP)]
        targets = torch.zeros(len(pairs), len(self.spec.answers))  # the VQA accuracy that each answer would earn
        for row, (_, sample) in zip(targets, pairs, strict=True):
            for answer, votes in Counter(map(str.casefold, sample.references)).items():
                if answer in self._answer_ids:
                    row[self._answer_ids[answer]] = min(1, votes / min(3, len(sample.references)))
        return F.cross_entropy(self._answer(moments, pairs), targets.to(self.device), label_smoothing=SMOOTHING)

    def _answer(self, moments: Moments, pairs: Sequence[tuple[int, Sample]]) -> Tensor:
        assert self.answering
        clips = torch.tensor([place for place, _ in pairs], device=self.device)
        return self.answering(moments.of(clips), [sample.question for _, sample in pairs])

    def _captions_loss(self, moments: Moments, places: Sequence[int], groups: Groups) -> Tensor:
        chosen = (some_of(group[0].references, CAPTIONS_PER_STEP) for group in groups)
        pairs = [(place, text) for place, texts in zip(places, chosen, strict=True) for text in texts]
        surprises, lengths = self._surprises(moments, pairs, SMOOTHING)
        return surprises.sum() / lengths.sum()

    def _surprises(self, moments: Moments, pairs: Sequence[tuple[int, str]], smoothing: float) -> tuple[Tensor, Tensor]:
        """Each caption's cross-entropy, and its length."""
        assert self.writing
        rows = [[START, *self.vocabulary.encode(text), END][: self.spec.max_length + 2] for _, text in pairs]
        ids, clips = pad_texts([rows], self.device)[0], torch.tensor([place for place, _ in pairs], device=self.device)
        every, targets = self.writing(moments.of(clips), ids[:, :-1]).flatten(0, 1), ids[:, 1:]
        each = F.cross_entropy(every, targets.flatten(), ignore_index=PAD, reduction="none", label_smoothing=smoothing)
        return each.view_as(targets).sum(1), (targets != PAD).sum(1)

    def predict(self, seen: Seen, groups: Groups, quick: bool = False) -> list[str]:
        return [next(iter(ranked)) for ranked in self.rank(seen, groups, 1)]

    def rank(self, seen: Seen, groups: Groups, top: int) -> list[dict[str, float]]:
        """A caption comes with the geometric mean of its words' probabilities."""
        moments, pairs = self.encode(seen), [(place, sample) for place, group in enumerate(groups) for sample in group]
        answers = iter(self._ranked_answers(moments, [pair for pair in pairs if pair[1].question], top))
        captions = iter(self._captions(moments, [place for place, sample in pairs if not sample.question]))
        return [next(answers if sample.question else captions) for _, sample in pairs]

    def _ranked_answers(self, moments: Moments, pairs: list[tuple[int, Sample]], top: int) -> list[dict[str, float]]:
        if not pairs:
            return []
        ranked = self._answer(moments, pairs).softmax(-1).sort(descending=True, stable=True)
        rows = zip(ranked.indices[:, :top].tolist(), ranked.values[:, :top].tolist(), strict=True)
        return [{self.spec.answers[i]: chance for i, chance in zip(*row, strict=True)} for row in rows]

    def _captions(self, moments: Moments, places: list[int]) -> list[dict[str, float]]:
        if not places:
            return []
        assert self.writing
        some = moments.of(torch.tensor(places, device=self.device))
        ids = self.writing.search(some, self.spec.beam_size, self.spec.max_length)
        texts = list(map(self.vocabulary.decode, ids.tolist()))
        surprises, lengths = self._surprises(some, list(enumerate(texts)), 0)
        return [{text: chance} for text, chance in zip(texts, (-surprises / lengths).exp().tolist(), strict=True)]

    def explain(self, seen: Seen, predictions: Sequence[str]) -> list[Explanation]:
        return [Explanation() for _ in predictions]

    def concepts_behind(self, seen: Seen, said: Sample) -> list[str]:
        return []

    def image_vectors(self, seen: Seen) -> Tensor:
        """Each cell's mean colour. The encoder is blind to much that would show a clip to be foreign."""
        return seen.mean_frame()[:, 1:].float().unflatten(2, (-1, 3)).mean(2).flatten(1)

    def look(self, pictures: Sequence[Image], seen: Seen, said: Sample) -> Image:
        return spotlight(pictures, seen, Layout(self.spec.grid, False), lambda some: self.loss(some, [[said]]))
