"""Using a trained model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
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

    def _extracted(self, images: Sequence[Picture | Stored], doing: str) -> Iterator[tuple[list[Source], Tensor]]:
        if isinstance(images, str | bytes | PathLike) or not hasattr(images, "__len__"):
            raise FedaimError("Give a list of images, even if there is only one.")
        if isinstance(images, np.ndarray) and images.ndim == 3 and images.shape[2] <= 4:
            raise FedaimError(f"The array has the shape {images.shape}, which is one image. Put it in a list.")
        remarks: list[tuple[str, set[str]]] = []
        for batch in in_batches(images, self._backbone.batch_size, doing):
            sources = [as_source(image, self._view) for image in batch]
            features = torch.from_numpy(self._cache.extract(sources)).to(self._device)
            remarks += [(source.name, source.remarks) for source in sources]
            for warning in warnings_for(remarks) if len(remarks) == len(images) else ():
                log.warning("%s", warning)
            yield sources, features


@dataclass
class Output:
    text: str
    look: Callable[[], Image]
    likeliest: dict[str, float] = field(default_factory=dict)


def _look(model: Model, source: Source, features: Tensor, said: Sample) -> Image:
    """Of several frames, the middle one is shown."""
    return model._model.look(frames_in(source, 1).pictures[0], features, said)


def captions(model: Model, images: Sequence[Picture | Stored]) -> Iterator[Output]:
    network = model._model
    if "captioning" not in network.tasks:
        raise FedaimError(f"{model._folder}: this model answers questions. Use ask, or name a captioning client.")
    for pictures, features in model._extracted(images, "Captioning"):
        with torch.no_grad(), autocast(model._device):
            texts = network.predict(features, [[Sample(0, "", ())]] * len(features))
        for picture, row, text in zip(pictures, features, texts, strict=True):
            yield Output(text, partial(_look, model, picture, row, Sample(0, "", (text,))))


def answers(
    model: Model, images: Sequence[Picture | Stored], questions: Sequence[str], top: int = 1
) -> Iterator[Output]:
    """For each image in turn, one for each question."""
    network = model._model
    if "vqa" not in network.tasks:
        raise FedaimError(f"{model._folder}: this model writes captions. Use caption, or name a vqa client.")
    if isinstance(questions, str) or not questions or top < 1:
        raise FedaimError("Give a list of one or more questions, and ask for one answer or more.")
    if not all(0 < len(question.strip()) <= MAX_TEXT_LENGTH for question in questions):
        raise FedaimError(f"The question must have from 1 to {MAX_TEXT_LENGTH:,} characters.")
    for doubt in (doubt for question in questions for doubt in network.doubts(question)):
        log.warning("%s", doubt)
    for pictures, features in model._extracted(images, "Answering"):
        with torch.no_grad(), autocast(model._device):
            ranked = network.rank_answers(features, questions, top)
        asked = product(zip(pictures, features, strict=True), questions)
        for ((picture, row), question), likeliest in zip(asked, ranked, strict=True):
            said = Sample(0, "", (next(iter(likeliest)),), question)
            yield Output(said.references[0], partial(_look, model, picture, row, said), likeliest)
