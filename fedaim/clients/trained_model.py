"""Using a trained model."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from PIL.Image import Image

from fedaim.aimnet.backbones import open_backbone
from fedaim.clients.batches import Batches
from fedaim.clients.model_folder import read_model
from fedaim.clients.scoring import score, write_predictions
from fedaim.config import DataSettings, Task
from fedaim.data.dataset import load_test_set, log_skipped
from fedaim.data.feature_cache import FeatureCache
from fedaim.data.images import load_image, upright_rgb
from fedaim.data.limits import MAX_TEXT_LENGTH
from fedaim.data.samples import Sample
from fedaim.devices import autocast, pick_device
from fedaim.errors import FedaimError
from fedaim.storage import write_json
from fedaim.terminal import in_batches, log

Picture = str | PathLike[str] | Image


class Model:
    """One client's trained model. Get one from `fedaim.load_model`."""

    def __init__(self, folder: str | PathLike[str]) -> None:
        self._folder, self._device = Path(folder), pick_device()
        model, features, trained_on = read_model(self._folder)
        self._model, self._backbone = model.to(self._device), open_backbone(features)
        if self._backbone.key != trained_on:
            log.warning("%s: was trained on the backbone %s, not %s.", folder, trained_on, self._backbone.key)

    @property
    def task(self) -> Task:
        """Either "captioning" or "vqa"."""
        return self._model.spec.task

    def caption(self, image: Picture) -> str:
        """Describe an image, given as a path or a Pillow image."""
        return self.caption_all([image])[0]

    def caption_all(self, images: Sequence[Picture]) -> list[str]:
        """Describe many images, in batches."""
        self._require("captioning", "answers questions. Use ask")
        batches = in_batches(images, self._backbone.batch_size, "Captioning")
        return [caption for batch in batches for caption in self._predict(batch)]

    def ask(self, image: Picture, question: str) -> str:
        """Answer a question about an image."""
        self._require("vqa", "writes captions. Use caption")
        if not 0 < len(question.strip()) <= MAX_TEXT_LENGTH:
            raise FedaimError(f"The question must have from 1 to {MAX_TEXT_LENGTH:,} characters.")
        return self._predict([image], question)[0]

    def _require(self, task: Task, otherwise: str) -> None:
        if self.task != task:
            raise FedaimError(f"{self._folder}: this model {otherwise}, or name a {task} client's folder.")

    @torch.inference_mode()
    def _predict(self, images: Sequence[Picture], question: str = "") -> list[str]:
        pictures = [upright_rgb(i) if isinstance(i, Image) else load_image(Path(i)) for i in images]
        features = torch.from_numpy(self._backbone.extract(pictures)).to(self._device)
        with autocast(self._device):
            return self._model.predict(features, [[Sample(0, "", question=question)]] * len(images))


def evaluate(model: Model, data: DataSettings, out: Path, shuffle_images: bool = False) -> dict[str, float]:
    """Write predictions.json and scores.json for `data.test`. Shuffling shows what the images are worth."""
    dataset = load_test_set(data)
    log_skipped(data.test[0].name, dataset.skipped)
    cache = FeatureCache(model._backbone)
    cache.fill(dataset)
    test = Batches.of(dataset, "test", cache)
    if shuffle_images:
        order = np.random.default_rng(0).permutation(len(test))
        other = dict(zip(order, np.roll(order, 1), strict=True))  # a cycle: no image keeps its place
        test = replace(test, digests=[test.digests[other[i]] for i in range(len(test))])
    predictions = test.predict(model._model)
    write_predictions(out / "predictions.json", model.task, test.samples, predictions)
    scores = score(model.task, test.samples, predictions)
    for note in scores.notes:
        log.warning("%s", note)
    write_json(out / "scores.json", scores.values)
    return scores.values
