"""A model that gives each of a site's labels a probability. It labels images, and finds what a report should state.

At home, a ridge regression reads the frozen features. The concept map adds what all sites know of the label's listed
words. Validation then chooses how the two are mixed, and how readily a label is stated. No optimiser is needed.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.concept_map import ConceptMap
from fedaim.aimnet.map_learning import MapTeacher
from fedaim.aimnet.shared import InputShape
from fedaim.data.samples import LIST_MARK, Sample
from fedaim.eval.labels import FEWEST_POSITIVES, Chosen, as_table, auroc_terms, counted_labels
from fedaim.features.batches import Batches, Groups
from fedaim.features.extraction import FeatureFacts
from fedaim.features.seen import Seen
from fedaim.models.abilities import Explaining, Explanation, UsesMap, Validation
from fedaim.models.attention_picture import Layout, spotlight
from fedaim.models.listed_words import ListedWords, as_one_vector
from fedaim.models.seam import PREDICTION_BATCH, LocalModel
from fedaim.settings.base import Task
from fedaim.settings.schema import Plan

NO_LABEL = "(none)"
RIDGE = 6.0
MAP_SHARES = (0.0, 0.6)
SLOPE_PRIOR = 10.0  # how strongly a label's slope is drawn to that of all labels
MOST_LABELS = 2_000


class LabellerSpec(BaseModel):
    task: Task
    shape: InputShape
    map_width: int | None  # None without a concept map
    has_boxes: bool
    concepts: list[str]
    names: list[str]

    @classmethod
    def fields_for(cls, plan: Plan, task: Task, train: Batches, facts: FeatureFacts) -> dict[str, Any]:
        has_boxes = facts.labels is not None
        width = train.take([0])[0].frames.shape[-1] - has_boxes  # a label's number is no feature
        return {
            "task": task,
            "shape": InputShape(width, plan.features.grid, len(facts.concepts), facts.zero_shot),
            "map_width": plan.model.width if plan.model.concept_map else None,
            "has_boxes": has_boxes,
            "concepts": facts.concepts,
        }


class Labeller(LocalModel, UsesMap, Explaining):
    takes_steps = False
    least_chance = 1e-6  # of a label that is stated
    mean: Tensor
    scale: Tensor
    mixing: Tensor  # (names, 3): a label's log-odds are these times its own score, the map's and 1
    thresholds: Tensor  # (names,), in log-odds

    def __init__(self, spec: LabellerSpec) -> None:
        super().__init__()
        self.spec, self.tasks, self.input_shape = spec, (spec.task,), spec.shape
        width, count = spec.shape.feature_width, len(spec.names)
        self.listed = ListedWords(spec.concepts, width)
        self.concept_map = ConceptMap(width, len(spec.concepts), spec.map_width) if spec.map_width else None
        self.weight = nn.Parameter(torch.zeros(count, 2 * width), requires_grad=False)
        for name, shape in {
            "mean": [2 * width],
            "scale": [2 * width],
            "mixing": [count, 3],
            "thresholds": [count],
        }.items():
            self.register_buffer(name, torch.zeros(shape))

    def description(self) -> dict[str, Any]:
        return self.spec.model_dump(mode="json")

    def row_names(self) -> dict[str, Sequence[str]]:
        return dict.fromkeys(("weight", "mixing", "thresholds"), self.spec.names)

    def labels_of(self, sample: Sample) -> Collection[str]:
        """Those to learn from."""
        return sample.references

    def judged_labels_of(self, sample: Sample) -> Collection[str]:
        return self.labels_of(sample)

    # Scores

    def _vectors(self, seen: Seen) -> Tensor:
        """(B, 2F): the whole image and its mean cell, over all of a sample's views."""
        rows = seen.mean_frame()[..., : self.spec.shape.feature_width].float()
        return torch.cat([rows[:, 0], rows[:, 1:].mean(1)], dim=1)

    def _inputs(self, vectors: Tensor) -> Tensor:
        return F.normalize((vectors - self.mean) * self.scale, dim=1)

    def _scores(self, vectors: Tensor) -> Tensor:
        """(B, names, 2): the site's own, and the map's log-probability of the label's listed words."""
        own = self._inputs(vectors) @ self.weight.T
        if self.concept_map is None or not len(columns := self.concept_map.columns):
            return torch.stack([own, torch.zeros_like(own)], dim=2)
        words = F.normalize(self._listed_words.to(own.device)[:, columns], p=1, dim=1)
        images = as_one_vector(*vectors.chunk(2, dim=1))
        return torch.stack([own, self.listed.predict(self.concept_map, images) @ words.T], dim=2)

    @cached_property
    def _listed_words(self) -> Tensor:
        """(names, entries). The last entry, for texts with no listed word, says nothing of any one label."""
        return F.pad(self.listed.shares([[name] for name in self.spec.names])[:, :-1], (0, 1))

    def log_odds(self, seen: Seen) -> Tensor:
        with torch.autocast(seen.device.type, enabled=False):
            return (self._scores(self._vectors(seen)) * self.mixing[:, :2]).sum(2) + self.mixing[:, 2]

    # Learning

    def map_teacher(self, train: Batches) -> MapTeacher | None:
        return MapTeacher(self.concept_map, self.listed.examples(train), len(train)) if self.concept_map else None

    def _table(self, batches: Batches, judged: bool = False) -> tuple[Tensor, Tensor]:
        """Each image's vector, and which labels it has."""
        vectors = torch.cat([self._vectors(seen) for seen, _ in batches.in_order(PREDICTION_BATCH)])
        labels_of = self.judged_labels_of if judged else self.labels_of
        rows = [{label.casefold() for sample in group for label in labels_of(sample)} for group in batches.groups]
        true = as_table([name.casefold() for name in self.spec.names], rows)
        return vectors.to(self.device), torch.from_numpy(true).to(self.device)

    @torch.no_grad()
    def fit(self, train: Batches) -> Tensor:
        """Returns each label's share of the images."""
        vectors, true = self._table(train)
        variance, self.mean[:] = torch.var_mean(vectors, dim=0, correction=0)
        self.scale[:] = (variance + 0.01 * variance.mean() + 1e-12).rsqrt()
        inputs, shares = self._inputs(vectors), true.float().mean(0)
        identity = torch.eye(min(inputs.shape), device=inputs.device)
        if len(inputs) < inputs.shape[1]:  # the same solution, from the smaller system
            self.weight[:] = torch.linalg.solve(inputs @ inputs.T + RIDGE * identity, true.float() - shares).T @ inputs
        else:
            self.weight[:] = torch.linalg.solve(
                inputs.T @ inputs + RIDGE * identity, inputs.T @ (true.float() - shares)
            ).T
        self.mixing[:] = torch.stack([torch.ones_like(shares), 0 * shares, 0 * shares], dim=1)
        self.thresholds[:] = (2 * shares).clamp(self.least_chance, 0.5) - shares  # until validation sets them
        return shares

    @torch.no_grad()
    def calibrate(self, train: Batches, judge: Validation) -> float | None:
        """Rare labels have too few validation images for choices of their own, so one mix is chosen for all."""
        shares, (vectors, true) = self.fit(train), self._table(judge.validation, judged=True)
        scores = self._scores(vectors)
        spread, centre = torch.std_mean(scores, dim=0, correction=0)
        is_listed = spread[:, 1] > 1e-6
        standard, table = (scores - centre) / spread.clamp(min=1e-6), true.cpu().numpy()
        judged = counted_labels(table).nonzero()[0].tolist()

        def weights_for(share: float) -> Tensor:
            return torch.stack([1 - share * is_listed, share * is_listed], dim=1)

        def auroc_with(share: float) -> float:
            mixed = (standard * weights_for(share)).sum(2).cpu().numpy()
            return sum(auroc_terms(table[:, i], mixed[:, i]).mean() for i in judged)

        share = max(MAP_SHARES, key=auroc_with)
        mixed = (standard * weights_for(share)).sum(2)
        slopes, offsets = _logistic(mixed, true.float(), shares)
        self.mixing[:, :2] = slopes[:, None] * weights_for(share) / spread.clamp(min=1e-6)
        self.mixing[:, 2] = offsets - (self.mixing[:, :2] * centre).sum(1)
        odds = slopes * mixed + offsets

        # The best F1 comes of stating a label wherever its probability is above half that F1 (Lipton et al. 2014).
        ranked = odds.sigmoid().sort(0, descending=True).values
        stated = torch.arange(1, len(ranked) + 1, device=ranked.device)[:, None]
        half = (ranked.cumsum(0) / (stated + ranked.sum(0))).amax(0)
        self.thresholds[:] = half.clamp(min=self.least_chance).logit(1e-6)
        return share if self.concept_map else None

    def loss(self, seen: Seen, groups: Groups) -> Tensor:
        """Of saying each image's labels and no others."""
        rows = [{label for sample in group for label in self.labels_of(sample)} for group in groups]
        true = torch.from_numpy(as_table(self.spec.names, rows)).float().to(seen.device)
        return F.binary_cross_entropy_with_logits(self.log_odds(seen), true)

    # Use

    def worded(self, stated: Sequence[str], seen: Seen) -> str:
        """For one image."""
        return LIST_MARK.join(stated) or NO_LABEL

    def named_in(self, text: str) -> Collection[str]:
        return text.split(LIST_MARK)

    def predict(self, seen: Seen, groups: Groups, quick: bool = False) -> list[str]:
        return [next(iter(ranked)) for ranked in self.rank(seen, groups, 1)]

    def rank(self, seen: Seen, groups: Groups, top: int) -> list[dict[str, float]]:
        """With the chance that no label is missed or invented."""
        odds, names, found = self.log_odds(seen), self.spec.names, []
        is_stated = odds > self.thresholds
        sure = F.logsigmoid(odds.where(is_stated, -odds)).sum(1).exp().tolist()
        for place, (row, flags) in enumerate(zip(odds.sigmoid().tolist(), is_stated.tolist(), strict=True)):
            text = self.worded([name for name, flag in zip(names, flags, strict=True) if flag], seen[[place]])
            found.append({Chosen(text, dict(zip(names, row, strict=True))): sure[place]})
        return found  # type: ignore[return-value]

    def explain(self, seen: Seen, predictions: Sequence[str]) -> list[Explanation]:
        return [Explanation() for _ in predictions]

    def concepts_behind(self, seen: Seen, said: Sample) -> list[str]:
        return [name for name in self.spec.names if name in self.named_in(said.references[0])]

    def image_vectors(self, seen: Seen) -> Tensor:
        return self.listed.images(seen)

    def look(self, pictures: Sequence[Image], seen: Seen, said: Sample) -> Image:
        """What speaks for the stated labels. If there are none, what speaks against the others."""
        stated = [self.spec.names.index(name) for name in self.concepts_behind(seen, said)]

        def loss(some: Seen) -> Tensor:
            return -self.log_odds(some)[0, stated].sum() if stated else self.log_odds(some).sigmoid().sum()

        return spotlight(pictures, seen, Layout(self.spec.shape.grid, self.spec.has_boxes), loss)


def _logistic(scores: Tensor, true: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Each label's slope and offset. Half an image more keeps a rare one's chance above 0."""
    smoothed = (true.sum(0) + 0.5) / (len(true) + 0.5 / shares)
    wanted = smoothed.where(true.sum(0) < FEWEST_POSITIVES, true.mean(0)).clamp(1e-4, 1 - 1e-4)
    slopes, offsets, losses = torch.logspace(-1, 1.2, 34, device=scores.device), [], []
    for slope in slopes:
        low, high = torch.full_like(wanted, -80), torch.full_like(wanted, 80)
        for _ in range(24):
            middle = (low + high) / 2
            is_high = (slope * scores + middle).sigmoid().mean(0) > wanted
            low, high = low.where(is_high, middle), middle.where(is_high, high)
        offsets.append(middle)
        losses.append(F.binary_cross_entropy_with_logits(slope * scores + middle, true, reduction="none").sum(0))
    by_slope = torch.stack(losses)  # (slopes, names)
    common = slopes[by_slope.sum(1).argmin()]
    best = (by_slope + SLOPE_PRIOR / 2 * (slopes[:, None] - common) ** 2).argmin(0)
    return slopes[best], torch.stack(offsets).gather(0, best[None])[0]
