"""The few test images that a report shows, each with what the model made of it."""

import base64
import io

import torch
from PIL import Image, ImageOps

from fedaim.data.samples import Dataset
from fedaim.eval.results import Example
from fedaim.eval.task import task_of
from fedaim.features.batches import Batches
from fedaim.models.abilities import Explaining, Explanation
from fedaim.models.seam import LocalModel

EXAMPLES, THUMBNAIL = 8, 256


@torch.inference_mode()
def examples(model: LocalModel, dataset: Dataset, test: Batches) -> list[Example]:
    spread = test.spread(EXAMPLES)
    # A different question of each image, so that the examples do not all look alike.
    shown = Batches(spread.cache, spread.digests, [[g[i % len(g)]] for i, g in enumerate(spread.groups)])
    predictions = model.predict_all(shown)
    explanations = [Explanation() for _ in predictions]
    if isinstance(model, Explaining):
        explanations = model.explain(shown.features().to(model.device), predictions)
    return [
        Example(
            image=sample.image,
            jpeg=_thumbnail(dataset, sample.image),
            concepts=explanation.concepts[:10],
            question=sample.question,
            prediction=prediction,
            references=list(dict.fromkeys(sample.references))[:5],
            mistakes=task_of(model.tasks[0]).mistakes(sample, prediction),
            pointers=[] if sample.image in dataset.lengths else explanation.pointers,
        )
        for sample, prediction, explanation in zip(shown.samples, predictions, explanations, strict=True)
    ]


def _thumbnail(dataset: Dataset, image: str) -> str:
    """Of several frames, up to four are shown, to be read like lines of text."""
    frames, buffer = dataset.open_frames(image, 4, THUMBNAIL), io.BytesIO()
    picture = frames[0]
    if len(frames) > 1:
        side = THUMBNAIL // 2
        picture = Image.new("RGB", (2 * side, side * -(-len(frames) // 2)), "white")
        for place, frame in enumerate(frames):
            picture.paste(ImageOps.pad(frame, (side - 2, side - 2)), (place % 2 * side + 1, place // 2 * side + 1))
    picture.thumbnail((THUMBNAIL, THUMBNAIL))
    picture.info.clear()
    picture.save(buffer, "JPEG", quality=88)
    return base64.b64encode(buffer.getvalue()).decode()
