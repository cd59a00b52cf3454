"""Using a trained model."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from fedaim.data.containers.stored import Stored
from fedaim.data.images.checks import warnings_for
from fedaim.data.images.pictures import Picture, Source, as_source, frames_in
from fedaim.data.limits import MAX_TEXT_LENGTH
from fedaim.data.samples import Sample
from fedaim.errors import FedaimError
from fedaim.features.backbones import open_backbone
from fedaim.features.joined import open_cache
from fedaim.features.model_folders import FROZEN, models_from
from fedaim.inference.result import Result
from fedaim.machine.devices import autocast, pick_device
from fedaim.machine.terminal import in_batches, log
from fedaim.models.folder import own_files, read_model, read_view
from fedaim.settings.base import Task


class Model:
    """One client's trained model. Get one from `fedaim.load_model`."""

    def __init__(self, folder: str | PathLike[str], decoder: str | None = None) -> None:
        self._folder, self._device = own_files(Path(folder)), pick_device()
        with models_from(self._folder / FROZEN):
            model, features, trained_on = read_model(self._folder, decoder)
            self._model, self._backbone = model.to(self._device), open_backbone(features)
        self._cache = open_cache(self._backbone, model.own_extractor())
        self._view = read_view(self._folder)
        if self._backbone.key != trained_on:
            log.warning("%s: was trained on the backbone %s, not %s.", folder, trained_on, self._backbone.key)

    @property
    def task(self) -> Task:
        """Either "captioning" or "vqa". Of a model that does both, the one that its client names."""
        return self._model.tasks[0]

    @property
    def tasks(self) -> tuple[Task, ...]:
        return self._model.tasks

    @property
    def calibrated(self) -> bool:
        """Whether its probabilities were fitted to how often it is right."""
        return False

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
        return next(answers(self, [image], [question])).text

    def ask_all(
        self, images: Sequence[Picture], questions: Sequence[str], top: int = 5
    ) -> list[list[dict[str, float]]]:
        """Ask every question of every image: result[image][question] maps the likeliest answers to probabilities."""
        found = [output.likeliest for output in answers(self, images, questions, top)]
        return [found[i * len(questions) : (i + 1) * len(questions)] for i in range(len(images))]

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
    network, found = model._model, []
    features = torch.from_numpy(model._cache.extract(sources)).to(model._device)
    for source, row, texts in zip(sources, features, questions, strict=True):
        for question in texts:
            with torch.no_grad(), autocast(model._device):
                likeliest = network.rank_answers(row[None], [question], top)[0] if question else {}
                text = next(iter(likeliest or network.predict(row[None], [[Sample(0, "", ())]])))
            look = partial(_look, model, source, row, Sample(0, "", (text,), question))
            found.append(Result(question, text, likeliest.get(text), False, None, likeliest, look, list))
    return found


def warm_up(model: Model) -> None:
    """Load the frozen models now, so that a fault in them shows at once and the first caller does not wait."""
    if not model._backbone.key.startswith("imported-"):  # that has features only of the images that it knows
        blank = as_source(np.zeros((64, 64), np.uint8))
        results(model, [blank], [["What is it?" if task == "vqa" else "" for task in model.tasks]], 1)


def _look(model: Model, source: Source, features: Tensor, said: Sample) -> Image:
    """Of several frames, the middle one is shown."""
    return model._model.look(frames_in(source, 1).pictures[0], features, said)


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
    if "captioning" not in model.tasks:
        raise FedaimError(f"{model._folder}: this model answers questions. Use ask, or name a captioning client.")
    return _each(model, images, [""], 1)


def answers(
    model: Model, images: Sequence[Picture | Stored], questions: Sequence[str], top: int = 1
) -> Iterator[Result]:
    """For each image in turn, one for each question."""
    if "vqa" not in model.tasks:
        raise FedaimError(f"{model._folder}: this model writes captions. Use caption, or name a vqa client.")
    if isinstance(questions, str) or not questions or top < 1:
        raise FedaimError("Give a list of one or more questions, and ask for one answer or more.")
    check_questions(questions)
    for doubt in (doubt for question in questions for doubt in model._model.doubts(question)):
        log.warning("%s", doubt)
    return _each(model, images, questions, top)
