"""Precision and recall of noticed concepts. Usage: python -m benchmarks.concepts IMAGES CAPTIONS MODEL...

A concept is right if any of the image's reference captions uses it, in any form. Captions leave out much that
an image shows, so precision is understated.
"""

import sys
from collections import Counter
from pathlib import Path

import torch

from fedaim.data.dataset import load_test_set
from fedaim.features.backbones import open_backbone
from fedaim.features.batches import Batches
from fedaim.features.cache import FeatureCache
from fedaim.models.folder import read_model
from fedaim.settings.data import DataSettings
from fedaim.settings.model import REGIONS


def show(name: str, found: list[set[str]], truths: list[set[str]]) -> None:
    right = sum(len(words & truth) for words, truth in zip(found, truths, strict=True))
    print(
        f"{name}: precision {100 * right / sum(map(len, found)):.1f}, recall {100 * right / sum(map(len, truths)):.1f}"
    )


@torch.inference_mode()
def main(images: str, captions: str, *folders: str) -> None:
    dataset = load_test_set(DataSettings(task="captioning", images=Path(images), test=(Path(captions),)))
    for folder in folders:
        model, features, _ = read_model(Path(folder))
        cache = FeatureCache(open_backbone(features))
        cache.fill(dataset)
        test = Batches.of(dataset, "test", cache)
        used = (model.concept_index.find_all(" ".join(sample.references)) for sample in test.samples)
        truths = [{model.spec.concepts[i] for i in indices} for indices in used]
        found = [set(model.noticed(test.take([i])[0])[0]) for i in range(len(test))]
        show("zero-shot" if model.spec.shape.zero_shot else "multiple-instance", found, truths)
    commonest = {word for word, _ in Counter(word for truth in truths for word in truth).most_common(REGIONS)}
    show("these captions' commonest concepts, for every image", [commonest] * len(truths), truths)


if __name__ == "__main__":
    main(*sys.argv[1:])
