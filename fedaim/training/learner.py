"""One client's view of training: its learning curve, its best model and its test result."""

import base64
import io
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from fedaim.data.images import load_image
from fedaim.data.samples import Dataset
from fedaim.eval.captions import usual_metrics
from fedaim.eval.predictions import score, validation_score, write_predictions
from fedaim.eval.results import ClientResult, Example, RoundRecord
from fedaim.eval.scores import SLOW_METRICS
from fedaim.features.batches import Batches
from fedaim.features.cache import FeatureCache
from fedaim.federation.protocol import PREDICTOR_PREFIX
from fedaim.models.blending import RELIANCES
from fedaim.models.captioning.pointing import PointingCaptioner
from fedaim.models.folder import save_model
from fedaim.models.on_aimnet import SiteModel
from fedaim.settings.base import SPLITS
from fedaim.settings.member import Member
from fedaim.settings.schema import Plan
from fedaim.storage.checkpoints import Arrays
from fedaim.storage.run_folder import RunFolder

VALIDATION_IMAGES = 1_000
EXAMPLES, THUMBNAIL = 8, 256


def weights_of(model: SiteModel) -> Arrays:
    return {name: tensor.cpu().numpy().copy() for name, tensor in model.state_dict().items()}


def load_weights_into(model: SiteModel, weights: Arrays) -> None:
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})


class Learner:
    def __init__(self, plan: Plan, member: Member, model: SiteModel, dataset: Dataset, cache: FeatureCache) -> None:
        self.plan, self.member, self.model, self.dataset, self.cache = plan, member, model, dataset, cache
        self.validation = Batches.of(dataset, "val", cache).spread(VALIDATION_IMAGES)
        self.rounds: list[RoundRecord] = []
        self.best: Arrays = {}
        self.self_critical: list[RoundRecord] = []  # that stage's rounds, if `best` came from it

    @property
    def best_round(self) -> int | None:
        """Of equally good ones, the latest."""
        scored = [(record.val, record.round) for record in self.rounds if record.val is not None]
        return max(scored)[1] if scored else None

    def end_round(self, number: int, loss: float) -> RoundRecord:
        record = RoundRecord(round=number, loss=loss)
        self.rounds.append(record)
        if number % self.plan.training.validate_every == 0 or number == self.plan.rounds:
            self._validate(record)
        return record

    def _validation_score(self) -> float:
        predictions = self.validation.predict(self.model, quick=True)
        return validation_score(self.member.task, self.validation.samples, predictions)

    def _validate(self, record: RoundRecord) -> None:
        record.val = self._validation_score()
        if self.best_round == record.round:
            self.best = weights_of(self.model)

    def record(self) -> list[dict[str, Any]]:
        return [record.model_dump() for record in self.rounds]

    def restore(self, record: list[dict[str, Any]], best: Arrays) -> None:
        self.rounds, self.best = [RoundRecord(**values) for values in record], best

    def load_best(self) -> float:
        """Put the best weights into the model, and return their validation score."""
        if self.rounds[-1].val is None:  # the site missed the last round
            self._validate(self.rounds[-1])
        # The predictor had no part in that score, so the latest one stays.
        latest = {
            name: a for name, a in weights_of(self.model).items() if name.startswith(f"shared.{PREDICTOR_PREFIX}")
        }
        load_weights_into(self.model, self.best | latest)
        return max(record.val for record in self.rounds if record.val is not None)

    def _choose_reliance(self) -> float | None:
        """Of equally good ones, the least."""
        if self.model.shared.predictor is None:
            return None

        def score_with(reliance: float) -> float:
            self.model.reliance.fill_(reliance)
            return self._validation_score()

        chosen = max(RELIANCES, key=score_with)
        self.model.reliance.fill_(chosen)
        return chosen

    def finish(self, folder: RunFolder, notes: Sequence[str] = ()) -> ClientResult:
        """Save the best model, then its test predictions, and only then score them."""
        name, task = self.member.name, self.member.task
        self.load_best()
        reliance = self._choose_reliance()
        save_model(folder.model(name), self.model, self.plan.features, self.cache.extractor.key)
        test = Batches.of(self.dataset, "test", self.cache)
        predictions = test.predict(self.model)
        write_predictions(folder.model(name) / "predictions.json", task, test.samples, predictions)
        metrics = [metric for metric in usual_metrics() if self.plan.meteor or metric not in SLOW_METRICS]
        scores = score(task, test.samples, predictions, metrics)
        each = iter(scores.each)
        result = ClientResult(
            name=name,
            task=task,
            decoder=self.member.decoder,
            images={split: len(self.dataset.images(split)) for split in SPLITS},
            test=scores.values,
            rounds=self.rounds,
            self_critical=self.self_critical,
            best_round=self.best_round,
            predictor_weight=reliance,
            notes=[*scores.notes, *notes],
            skipped=[f"{skip.item} {skip.reason}" for skip in self.dataset.skipped],
            examples=self._examples(test.spread(EXAMPLES)),
            by_image=[(sum(islice(each, len(g))), len(g)) for g in test.groups] if scores.each else [],
        )
        result.save(folder.result(name))
        return result

    @torch.inference_mode()
    def _examples(self, shown: Batches) -> list[Example]:
        features = shown.features().to(self.model.feature_mean.device)
        concepts = self.model.top_concepts(features)
        # A different question of each image, so that the examples do not all look alike.
        shown = Batches(self.cache, shown.digests, [[g[i % len(g)]] for i, g in enumerate(shown.groups)])
        predictions = shown.predict(self.model)
        pointers = self.model.pointers(features, predictions) if isinstance(self.model, PointingCaptioner) else None
        return [
            Example(
                image=sample.image,
                jpeg=self._thumbnail(sample.image),
                concepts=words[:10],
                question=sample.question,
                prediction=prediction,
                references=list(dict.fromkeys(sample.references))[:5],
                pointers=pointers[i] if pointers else [],
            )
            for i, (sample, words, prediction) in enumerate(zip(shown.samples, concepts, predictions, strict=True))
        ]

    def _thumbnail(self, image: str) -> str:
        picture, buffer = load_image(self.dataset.folder / image, THUMBNAIL), io.BytesIO()
        picture.thumbnail((THUMBNAIL, THUMBNAIL))
        picture.info.clear()
        picture.save(buffer, "JPEG", quality=88)
        return base64.b64encode(buffer.getvalue()).decode()
