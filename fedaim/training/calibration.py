"""What lets a model say how sure it is, or that it cannot say: fitted at a site, and stored beside the model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import BaseModel

from fedaim.data.samples import Dataset, Sample
from fedaim.errors import FedaimError
from fedaim.eval.reliability import Reliability, reliability_of
from fedaim.eval.task import task_of
from fedaim.features.batches import Batches, Groups
from fedaim.features.cache import FeatureCache
from fedaim.features.seen import Seen
from fedaim.machine.devices import autocast
from fedaim.models.abilities import Explaining, doubts_of
from fedaim.models.folder import weights_id
from fedaim.models.seam import PREDICTION_BATCH, LocalModel
from fedaim.settings.base import Split, Task
from fedaim.storage.formats import CALIBRATION
from fedaim.training.confidence import Confidence
from fedaim.training.familiarity import Familiar

FILE = "calibration.json"
SUMMARISED = 400  # images, and different questions
FITTED_IMAGES, FITTED_WITHOUT_QUESTIONS = 1_000, 200  # captions are slow to write
UNLIKE_IMAGE = "the image is unlike those that this model was trained on"
UNLIKE_QUESTION = "the question is unlike those that this model was trained on"


@dataclass(frozen=True)
class SiteData:
    dataset: Dataset
    cache: FeatureCache
    train: Batches
    validation_images: int = FITTED_IMAGES

    def held_out(self, model: LocalModel, split: Split) -> dict[Task, Batches]:
        datasets = [self.dataset, self.dataset.other_task()] if self.dataset.also else [self.dataset]
        return {task: Batches.of(own, split, self.cache) for task, own in zip(model.tasks, datasets, strict=False)}


@dataclass
class Said:
    likeliest: dict[str, float]  # the first is what the model says
    calibrated: bool
    unlike: str | None

    @property
    def text(self) -> str:
        return next(iter(self.likeliest))

    @property
    def confidence(self) -> float:
        return self.likeliest[self.text]


class Calibration(BaseModel):
    """Empty for a model of an earlier release. A part is missing if the site had too few samples for it."""

    confidence: dict[Task, Confidence] = {}
    images: Familiar | None = None
    questions: Familiar | None = None
    accuracy: float | None = None  # that its site needs, if an export fixed that

    @classmethod
    @torch.inference_mode()
    def fitted(cls, model: LocalModel, data: SiteData) -> "Calibration":
        if not isinstance(model, Explaining):
            return cls().refitted(model, data)
        some = data.train.spread(SUMMARISED)
        images = [model.image_vectors(seen) for seen, _ in some.in_order(PREDICTION_BATCH)]
        asked = Counter(sample.question for sample in data.train.samples if sample.question)
        texts = list(asked)[:: 1 + len(asked) // SUMMARISED]
        texts = list(dict.fromkeys([*texts, *(text for text, _ in asked.most_common(SUMMARISED // 8))]))
        questions = model.question_vectors(texts) if texts else None
        return cls(
            images=Familiar.of(torch.cat(images), some.owners),
            questions=None if questions is None else Familiar.of(questions, texts, [asked[text] for text in texts]),
        ).refitted(model, data)

    def refitted(self, model: LocalModel, data: SiteData) -> "Calibration":
        """For another model of the same data."""
        found = {}
        for task, validation in data.held_out(model, "val").items():
            most = FITTED_IMAGES if task_of(task).asks else FITTED_WITHOUT_QUESTIONS
            some = validation.spread(min(data.validation_images, most))
            said = Calibration().of_all(model, some)
            right = [task_of(task).rightness(sample, one.text) for sample, one in zip(some.samples, said, strict=True)]
            if confidence := Confidence.fitted([one.confidence for one in said], right):
                found[task] = confidence
        return self.model_copy(update={"confidence": found})

    @torch.no_grad()
    def of_batch(self, model: LocalModel, seen: Seen, groups: Groups, top: int = 1) -> list[Said]:
        with autocast(model.device):
            ranked = model.rank(seen.to(model.device), groups, top)
        questions = [sample.question for group in groups for sample in group]
        asked = [question for question in questions if question]
        odd_images, odd_questions = [False] * len(groups), dict[str, bool]()
        if isinstance(model, Explaining) and self.images:
            odd_images = self.images.are_strange(model.image_vectors(seen))
        if isinstance(model, Explaining) and self.questions and asked:
            odd_questions = dict(zip(asked, self.questions.are_strange(model.question_vectors(asked)), strict=True))
        is_odd = [odd for odd, group in zip(odd_images, groups, strict=True) for _ in group]
        found = []
        for question, likeliest, is_odd_image in zip(questions, ranked, is_odd, strict=True):
            confidence = self.confidence.get(model.task_for(question) or "")
            is_odd_question = question and (odd_questions.get(question) or doubts_of(model, question))
            unlike = UNLIKE_IMAGE if is_odd_image else UNLIKE_QUESTION if is_odd_question else None
            found.append(Said(confidence.of_all(likeliest) if confidence else likeliest, bool(confidence), unlike))
        return found

    @torch.inference_mode()
    def of_all(self, model: LocalModel, batches: Batches) -> list[Said]:
        """One for each of `batches.samples`."""
        model.eval()
        return [said for batch in batches.in_order(PREDICTION_BATCH) for said in self.of_batch(model, *batch)]

    def save(self, folder: Path) -> None:
        CALIBRATION.write(folder / FILE, {"weights_sha256": weights_id(folder), **self.model_dump()})

    @classmethod
    def load(cls, folder: Path) -> "Calibration":
        if not (folder / FILE).exists():
            return cls()
        check_belongs(folder / FILE, CALIBRATION.read(folder / FILE))
        return CALIBRATION.read_as(cls, folder / FILE)


def check_belongs(path: Path, stored: Mapping[str, object]) -> None:
    if stored.get("weights_sha256") != weights_id(path.parent):
        raise FedaimError(f"{path}: belongs to other weights. Copy the whole folder again, or let its run finish.")


def reliability(task: Task, samples: Sequence[Sample], said: Sequence[Said]) -> Reliability | None:
    """None without references, and for captions that have no confidence."""
    if not (said and all(sample.references for sample in samples) and (samples[0].question or said[0].calibrated)):
        return None
    right = [task_of(task).rightness(sample, one.text) for sample, one in zip(samples, said, strict=True)]
    return reliability_of(
        [one.confidence for one in said], right, [bool(one.unlike) for one in said], said[0].calibrated
    )
