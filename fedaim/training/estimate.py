"""A rough forecast of a run's time and disk space, from arithmetic alone: no backbone is loaded."""

import time
from collections.abc import Mapping

import torch

from fedaim.aimnet.shared import InputShape, SharedEncoder
from fedaim.data.samples import Dataset
from fedaim.errors import FedaimError
from fedaim.features.backbones import open_backbone
from fedaim.features.cache import FeatureCache
from fedaim.machine.devices import pick_device
from fedaim.settings.model import REGIONS
from fedaim.settings.schema import Agreement
from fedaim.training.falling_back import may_fall_back
from fedaim.training.trainer import steps_per_round

# The default backbone stands in for any pretrained one.
BACKBONE_FLOPS, FEATURE_WIDTH = 35e9, 768
# Shares of the plain matrix-product rate that extraction and training reach on a CPU.
EXTRACTION_EFFICIENCY, TRAINING_EFFICIENCY = 0.9, 0.4
TYPICAL_VOCABULARY, TYPICAL_WORDS_PER_IMAGE = 2_500, {"captioning": 70, "vqa": 10}


def estimate(plan: Agreement, datasets: Mapping[str, Dataset]) -> dict[str, int]:
    missing = {digest for dataset in datasets.values() for digest in dataset.digests.values()}
    try:
        cache = FeatureCache(open_backbone(plan.features))
        missing = {digest for digest in missing if not cache.path(digest).exists()}
    except FedaimError:  # the backbone was never downloaded, so nothing of it is cached
        pass
    with torch.device("meta"):
        shared = SharedEncoder(plan.model, InputShape(FEATURE_WIDTH, plan.features.grid, 1, True))
    shared_size, aimnet_size = (sum(weight.numel() for weight in part.parameters()) for part in (shared, shared.aimnet))
    decoder_size = plan.model.width * (14 * plan.model.width + TYPICAL_VOCABULARY)
    training = 0
    for member in plan.clients:
        images = len(datasets[member.name].images("train"))
        seen = plan.rounds * steps_per_round(plan, images) * min(plan.training.batch_size, images)
        seen = round(seen * member.entry.step_cost * (1 + may_fall_back(plan, images)))
        training += 6 * seen * (aimnet_size * REGIONS + decoder_size * TYPICAL_WORDS_PER_IMAGE[member.task])
    extraction = 0 if plan.features.backbone == "pixels" else len(missing) * BACKBONE_FLOPS
    rate = _flops_per_second()
    return {
        "images_to_extract": len(missing),
        "extraction_seconds": round(extraction / rate / EXTRACTION_EFFICIENCY),
        "training_seconds": round(training / rate / TRAINING_EFFICIENCY),
        "cache_bytes": len(missing) * (1 + plan.features.grid**2) * FEATURE_WIDTH * 2,
        # Six float32 copies of a client's model: weights, two moments, the best, the update, the result.
        "run_bytes": len(datasets) * 24 * (shared_size + decoder_size),
    }


def _flops_per_second() -> float:
    matrix, seconds = torch.ones(1024, 1024, device=pick_device()), []
    for _ in range(4):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - started)
    return 2 * 1024**3 / min(seconds)
