"""A rough forecast of a run's time and disk space, from counts of operations and the speed of one matrix product."""

import math
import time
from collections.abc import Mapping, Sequence
from functools import cache

import torch

from fedaim.aimnet.shared import InputShape, SharedEncoder
from fedaim.data.samples import Dataset
from fedaim.errors import FedaimError
from fedaim.features.backbones import open_backbone
from fedaim.features.cache import FeatureCache
from fedaim.machine.devices import pick_device
from fedaim.models.families import family_of
from fedaim.settings.model import REGIONS
from fedaim.settings.schema import Agreement

# The default backbone stands in for any pretrained one.
BACKBONE_FLOPS, FEATURE_WIDTH = 35e9, 768
# Shares of the plain matrix-product rate that extraction and training reach on a CPU. Extraction is in integers.
EXTRACTION_EFFICIENCY, TRAINING_EFFICIENCY = 1.4, 0.4
TOWER_EFFICIENCY, TUNING_EFFICIENCY = 0.7, 0.5  # the same for a pretrained vision-language model
ROUND_SECONDS, STEP_SECONDS = 0.2, 0.03  # of a site, however small its model
TOKENIZER_SECONDS, METEOR_SECONDS = 1, 10  # Java's, for a site's test captions
TYPICAL_VOCABULARY, TYPICAL_WORDS_PER_IMAGE = 2_500, {"captioning": 70, "vqa": 10}


def estimate(plan: Agreement, datasets: Mapping[str, Dataset]) -> dict[str, int]:
    on_aimnet = [datasets[member.name] for member in plan.clients if member.on_aimnet]
    try:
        missing = _missing_frames(on_aimnet, plan.features.frames, FeatureCache(open_backbone(plan.features)))
    except FedaimError:  # the backbone was never downloaded, so nothing of it is cached
        missing = _missing_frames(on_aimnet, plan.features.frames)
    with torch.device("meta"):
        shared = SharedEncoder(plan.model, InputShape(FEATURE_WIDTH, plan.features.grid, 1, True))
    shared_size, aimnet_size = (sum(weight.numel() for weight in part.parameters()) for part in (shared, shared.aimnet))
    decoder_size = plan.model.width * (14 * plan.model.width + TYPICAL_VOCABULARY)
    rate, seen_by_own = _flops_per_second(torch.float32), set[tuple[str, str]]()
    images, frames = set(missing), sum(missing.values())
    extraction = 0.0 if plan.features.backbone == "pixels" else frames * BACKBONE_FLOPS / rate / EXTRACTION_EFFICIENCY
    cached, training, weights = frames * (1 + plan.features.grid**2) * FEATURE_WIDTH, 0.0, 0
    scoring = 0.0
    for member in plan.clients:
        dataset, family = datasets[member.name], family_of(member.entry)
        count = len(dataset.images("train"))
        schedule = family.schedule(plan, member, count)
        seen = plan.rounds * schedule.steps * min(schedule.batch_size, count)
        validations = plan.rounds // schedule.validate_every + 3
        predicted = validations * min(schedule.validation_images, len(dataset.images("val"))) + len(
            dataset.images("test")
        )
        training += plan.rounds * (ROUND_SECONDS + schedule.steps * STEP_SECONDS)
        if member.task == "captioning" or dataset.also:
            scoring += TOKENIZER_SECONDS + METEOR_SECONDS * plan.meteor
        if cost := family.cost(plan, member, dataset):
            own = family.own_extractor(member) or open_backbone(family.extractor(plan, member))
            due = _missing_frames([dataset], own.frames, FeatureCache(own))
            new = sum(length for key, length in due.items() if (own.key, key) not in seen_by_own)
            seen_by_own |= {(own.key, key) for key in due}
            own_rate = _flops_per_second(cost.dtype)
            extraction += new * cost.extraction / own_rate / TOWER_EFFICIENCY
            training += (seen * cost.training + predicted * cost.prediction) / own_rate / TUNING_EFFICIENCY
            images, cached = images | set(due), cached + new * cost.cached_numbers
            weights += shared_size * member.on_aimnet + cost.trained_weights
        else:
            size = aimnet_size * REGIONS + decoder_size * TYPICAL_WORDS_PER_IMAGE.get(member.task, 0)
            training += 6 * (seen + predicted) * family.step_cost(member, count) * size / rate / TRAINING_EFFICIENCY
            weights += shared_size + decoder_size
    return {
        "images_to_extract": len(images),
        "extraction_seconds": math.ceil(extraction),
        "training_seconds": math.ceil(training),
        # A run starts as this process has, by importing the libraries and reading the data.
        "other_seconds": math.ceil(time.process_time() + scoring),
        "cache_bytes": 2 * cached,
        # Six float32 copies of a client's model: weights, two moments, the best, the update, the result.
        "run_bytes": 24 * weights,
    }


def _missing_frames(datasets: Sequence[Dataset], most: int, cache: FeatureCache | None = None) -> dict[str, int]:
    lengths = {data.key(image): min(most, data.lengths.get(image, 1)) for data in datasets for image in data.digests}
    return {key: length for key, length in lengths.items() if cache is None or not cache.path(key).exists()}


@cache
def _flops_per_second(dtype: torch.dtype) -> float:
    matrix, seconds = torch.ones(1024, 1024, dtype=dtype, device=pick_device()), []
    for _ in range(4):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - started)
    return 2 * 1024**3 / min(seconds)
