"""The few test images that a report shows, each with what the model made of it."""

import base64
import io

import torch

from fedaim.data.samples import Dataset
from fedaim.eval.results import Example
from fedaim.features.batches import Batches
from fedaim.models.seam import LocalModel

EXAMPLES, THUMBNAIL = 8, 256


@torch.inference_mode()
def examples(model: LocalModel, dataset: Dataset, test: Batches) -> list[Example]:
    spread = test.spread(EXAMPLES)
    # A different question of each image, so that the examples do not all look alike.
    shown = Batches(spread.cache, spread.digests, [[g[i % len(g)]] for i, g in enumerate(spread.groups)])
    predictions = model.predict_all(shown)
    explanations = model.explain(shown.features().to(model.device), predictions)
    return [
        Example(
            image=sample.image,
            jpeg=_thumbnail(dataset, sample.image),
            concepts=explanation.concepts[:10],
            question=sample.question,
            prediction=prediction,
            references=list(dict.fromkeys(sample.references))[:5],
            pointers=explanation.pointers,
        )
        for sample, prediction, explanation in zip(shown.samples, predictions, explanations, strict=True)
    ]


def _thumbnail(dataset: Dataset, image: str) -> str:
    picture, buffer = dataset.open_image(image, THUMBNAIL), io.BytesIO()
    picture.thumbnail((THUMBNAIL, THUMBNAIL))
    picture.info.clear()
    picture.save(buffer, "JPEG", quality=88)
    return base64.b64encode(buffer.getvalue()).decode()
