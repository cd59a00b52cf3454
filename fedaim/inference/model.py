"""Using a trained model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from PIL.Image import Image

from fedaim.data.containers.stored import Stored
from fedaim.data.images.checks import warnings_for
from fedaim.data.images.pictures import Picture, Source, as_source, frames_in
from fedaim.data.limits import MAX_TEXT_LENGTH
from fedaim.data.samples import Sample
from fedaim.errors import FedaimError
from fedaim.eval.labels import Chosen
from fedaim.eval.task import task_of
from fedaim.features.model_folders import FROZEN, models_from
from fedaim.features.seen import Seen
from fedaim.inference.cases import Case, Cases
from fedaim.inference.result import Result
from fedaim.inference.site_data import site_dataset
from fedaim.inference.threshold import thresholds_for
from fedaim.machine.devices import pick_device
from fedaim.machine.terminal import in_batches, log
from fedaim.models.abilities import CANNOT_LOOK, Explaining, cache_for, doubts_of
from fedaim.models.folder import backbone_for, own_files, read_model, read_view
from fedaim.settings.base import Task
from fedaim.training.calibration import Calibration, Said

MOST_VIEWS = 4


class Model:
    """One client's trained model. Get one from `fedaim.load_model`."""

    def __init__(self, folder: str | PathLike[str], decoder: str | None = None, accuracy: float | None = None) -> None:
        self._folder, self._device = own_files(Path(folder)), pick_device()
        with models_from(self._folder / FROZEN):
            model, features, trained_on = read_model(self._folder, decoder)
            self._model, self._backbone = model.to(self._device), backbone_for(self._folder, features)
        self._cache = cache_for(model, self._backbone)
        self._view = read_view(self._folder)
        self._calibration = Calibration.load(self._folder)
        accuracy = self._calibration.accuracy if accuracy is None else accuracy
        self._thresholds = thresholds_for(self._calibration, self.tasks, accuracy, self._folder)
        self._cases: dict[Path, Cases] = {}
        if self._backbone.key != trained_on:
            log.warning("%s: was trained on the backbone %s, not %s.", folder, trained_on, self._backbone.key)

    @property
    def task(self) -> Task:
        """Such as "captioning" or "vqa". Of a model that does two, the one that its client names."""
        return self._model.tasks[0]

    @property
    def tasks(self) -> tuple[Task, ...]:
        return self._model.tasks

    @property
    def calibrated(self) -> bool:
        """Whether its probabilities were fitted to how often it is right."""
        return self.task in self._calibration.confidence

    def caption(self, image: Picture) -> str:
        """Describe an image, given as a path, bytes, an open file, a NumPy array or a Pillow image.

        A list of those is one sample of several images. So is a video, a volume or a folder with a DICOM series.
        """
        return self.caption_all([image])[0]

    def caption_all(self, images: Sequence[Picture]) -> list[str]:
        """Describe many images, in batches."""
        return [output.text for output in captions(self, images)]

    def ask(self, image: Picture, question: str) -> str:
        """Answer a question about an image."""
        return next(iter(self.ask_all([image], [question], 1)[0][0]))

    def ask_all(
        self, images: Sequence[Picture], questions: Sequence[str], top: int = 5
    ) -> list[list[dict[str, float]]]:
        """Ask every question of every image: result[image][question] maps the likeliest answers to probabilities."""
        found = [result.likeliest for result in answers(self, images, questions, top)]
        for doubt in (doubt for question in questions for doubt in doubts_of(self._model, question)):
            log.warning("%s", doubt)
        return [found[i * len(questions) : (i + 1) * len(questions)] for i in range(len(images))]

    def describe(self, image: Picture) -> Result:
        """As `caption`, with the confidence, any reason to be unsure and the evidence."""
        return self.describe_all([image])[0]

    def describe_all(self, images: Sequence[Picture]) -> list[Result]:
        return list(captions(self, images))

    def answer(self, image: Picture, question: str, top: int = 3) -> Result:
        """As `ask`, with the confidence, any reason to be unsure and the evidence."""
        return self.answer_all([image], [question], top)[0][0]

    def answer_all(self, images: Sequence[Picture], questions: Sequence[str], top: int = 3) -> list[list[Result]]:
        """result[image][question]"""
        found = list(answers(self, images, questions, top))
        return [found[i * len(questions) : (i + 1) * len(questions)] for i in range(len(images))]

    def similar(self, result: Result, data: str | PathLike[str], count: int = 3) -> list[Case]:
        """The training cases that look most like a result's image. `data` is the federation's file, or the site's."""
        if count < 1:
            raise FedaimError("Ask for one similar case or more.")
        if (file := Path(data).resolve()) not in self._cases:
            self._cases[file] = Cases(self._model, site_dataset(self._folder, self.task, file), self._cache)
        return self._cases[file].like(result._features, count)

    def look(self, image: Picture, question: str | None = None) -> Image:
        """The image, darkened wherever it gave no support to the model's caption, or its answer to `question`."""
        return next(captions(self, [image]) if question is None else answers(self, [image], [question])).look()


def check_questions(questions: Sequence[str]) -> None:
    if not all(0 < len(question.strip()) <= MAX_TEXT_LENGTH for question in questions):
        raise FedaimError(f"The question must have from 1 to {MAX_TEXT_LENGTH:,} characters.")
    if any(re.search("[\ud800-\udfff]", question) for question in questions):
        raise FedaimError("The question is not valid Unicode. Send it as UTF-8.")


def results(model: Model, sources: Sequence[Source], questions: Sequence[Sequence[str]], top: int) -> list[Result]:
    """One batch: for each source in turn, one result for each of its questions. An empty one asks for a caption."""
    seen = model._cache.extract(sources).to(model._device)
    groups = [[Sample(0, "", (), question) for question in texts] for texts in questions]
    asked = [(sources[i], seen[i : i + 1], text) for i, texts in enumerate(questions) for text in texts]
    every = model._calibration.of_batch(model._model, seen, groups, top)
    return [_result(model, *about, said) for about, said in zip(asked, every, strict=True)]


def _result(model: Model, source: Source, seen: Seen, question: str, said: Said) -> Result:
    threshold = model._thresholds.get(model._model.task_for(question) or "")
    sample = Sample(0, "", (said.text,), question)
    return Result(
        question=question,
        text=str(said.text),
        confidence=said.confidence if question or said.calibrated else None,
        calibrated=said.calibrated,
        unsure=said.unlike or (threshold.reason if threshold and said.confidence < threshold.confidence else None),
        likeliest=said.likeliest if question else {},
        labels=said.text.chances if isinstance(said.text, Chosen) else {},
        look=partial(_look, model, source, seen, sample),
        _features=seen,
        _find_concepts=partial(_concepts_behind, model, seen, sample),
    )


def warm_up(model: Model) -> None:
    """Load the frozen models now, so that a fault in them shows at once and the first caller does not wait."""
    if not model._backbone.key.startswith("imported-"):  # that has features only of the images that it knows
        blank = as_source(np.zeros((64, 64), np.uint8))
        results(model, [blank], [["What is it?" * task_of(task).asks for task in model.tasks]], 1)


@torch.no_grad()
def _concepts_behind(model: Model, seen: Seen, said: Sample) -> list[str]:
    return model._model.concepts_behind(seen, said) if isinstance(model._model, Explaining) else []


def _look(model: Model, source: Source, seen: Seen, said: Sample) -> Image:
    """A few views are each shown. Of more frames, the middle one is."""
    if not isinstance(model._model, Explaining):
        raise FedaimError(CANNOT_LOOK)
    length = int(seen.lengths[0])
    own = replace(seen, frames=seen.frames[:, :length])  # without the padding of its batch
    return model._model.look(frames_in(source, length if length <= MOST_VIEWS else 1).pictures, own, said)


def _each(model: Model, images: Sequence[Picture | Stored], questions: Sequence[str], top: int) -> Iterator[Result]:
    if isinstance(images, str | bytes | PathLike) or not hasattr(images, "__len__"):
        raise FedaimError("Give a list of images, even if there is only one.")
    if isinstance(images, np.ndarray) and images.ndim == 3 and images.shape[2] <= 4:
        raise FedaimError(f"The array has the shape {images.shape}, which is one image. Put it in a list.")
    remarks: list[tuple[str, set[str]]] = []
    for batch in in_batches(images, model._backbone.batch_size, "Answering" if questions[0] else "Captioning"):
        sources = [as_source(image, model._view) for image in batch]
        found = results(model, sources, [questions] * len(sources), top)
        remarks += [(source.name, source.remarks) for source in sources]
        for warning in warnings_for(remarks) if len(remarks) == len(images) else ():
            log.warning("%s", warning)
        yield from found


def captions(model: Model, images: Sequence[Picture | Stored]) -> Iterator[Result]:
    if not model._model.task_for(""):
        raise FedaimError(f"{model._folder}: this model answers questions. Use ask, or name a captioning client.")
    return _each(model, images, [""], 1)


def answers(
    model: Model, images: Sequence[Picture | Stored], questions: Sequence[str], top: int = 1
) -> Iterator[Result]:
    """For each image in turn, one for each question."""
    if not model._model.task_for("?"):
        raise FedaimError(f"{model._folder}: this model writes captions. Use caption, or name a vqa client.")
    if isinstance(questions, str) or not questions or top < 1:
        raise FedaimError("Give a list of one or more questions, and ask for one answer or more.")
    check_questions(questions)
    return _each(model, images, questions, top)
