"""Each decoder trains briefly on the GPU, in bf16, and from the same start on the CPU.

In a rehearsal the CPU plays the GPU's part too, in bf16. `python -m tests.gpu` runs this file.
"""

import os

import numpy as np
import pytest
import torch
from PIL import Image

from fedaim.aimnet.map_learning import map_step, summed_terms
from fedaim.aimnet.private_map import bounded_terms
from fedaim.data.dataset import load_dataset
from fedaim.data.demo import write_clips, write_demo
from fedaim.features.backbones import open_backbone
from fedaim.features.batches import Batches
from fedaim.features.cache import FeatureCache
from fedaim.features.extraction import Features
from fedaim.machine import devices
from fedaim.models.families import family_of, new_model, open_features, schedule_of
from fedaim.settings.catalog import DECODERS
from fedaim.settings.file import federation_from, load_federation
from fedaim.settings.model import FeatureSettings
from fedaim.training.calibration import Calibration, SiteData
from fedaim.training.learner import Learner
from fedaim.training.trainer import Trainer
from tests.models.tiny import TwoObjects
from tests.models.tiny_vlm import settings_for, write_vlm
from tests.tasks.sites import federation_of, write_films

DEVICE, STEPS = os.environ["FEDAIM_DEVICE"], 24
CASES = [
    *(
        pytest.param(name, task, {}, id=f"{name}-{task}")
        for name, entry in DECODERS.items()
        if entry.has_stages
        for task in entry.tasks
    ),
    pytest.param("spatial", "captioning", {"model.encoder": "mamba-nd", "model.encoder_depth": 2}, id="mamba-nd"),
]


def train(plan):
    """The trainer, the loss of each step, and a prediction for each validation sample."""
    (member,) = plan.clients
    family = family_of(member.entry)
    dataset, features = load_dataset(member), Features(family.extractor(plan, member), family.own_extractor(member))
    if member.decoder == "nbt":
        features.backbone = TwoObjects(labelled=True)
        features.backbone.labels = ["circle", "square"]
        features.cache = FeatureCache(features.backbone)
    facts, batches = features.prepare(dataset), Batches.of(dataset, "train", features.cache)
    trainer = Trainer(
        "site", plan, new_model(plan, member, batches, facts), batches, schedule_of(plan, member, len(batches))
    )
    losses = np.array([float(loss) for loss in trainer.round_steps(1)])
    return trainer, losses, trainer.model.predict_all(Batches.of(dataset, "val", features.cache))


@pytest.mark.parametrize(("decoder", "task", "overrides"), CASES)
def test_training_follows_the_cpu(tmp_path, monkeypatch, decoder, task, overrides):
    torch.set_num_threads(1)
    file = write_demo(tmp_path, {"site": task}, scene_count=40)
    if decoder == "motion":
        write_clips(tmp_path / "site", 24, "gpu")
        overrides = {"model.encoder": "mamba-nd", "model.encoder_depth": 2}
    small = {"topology": "hfl", "rounds": 1, "training.steps": STEPS, "training.batch_size": 8, "model.width": 32}
    if DECODERS[decoder].is_pretrained:
        pytest.importorskip("peft")
        overrides = settings_for(write_vlm(tmp_path / "vlm")) | {"clients.site.tuning.batch_size": 8}
    plan = load_federation(file, {**small, "clients.site.decoder": decoder, **overrides})
    monkeypatch.setenv("FEDAIM_PRECISION", "float32")
    monkeypatch.setenv("FEDAIM_DEVICE", "cpu")
    _, expected, written = train(plan)
    monkeypatch.setenv("FEDAIM_DEVICE", DEVICE)
    monkeypatch.setenv("FEDAIM_PRECISION", "bfloat16")
    if DEVICE == "cpu":
        monkeypatch.setattr(devices, "_has_bf16", lambda device: True)
    trainer, losses, predictions = train(plan)
    print(f"on the CPU: {expected.round(3)}\non {trainer.device}: {losses.round(3)}")

    assert trainer.model.device.type == DEVICE and not np.array_equal(losses, expected)
    assert losses[0] == pytest.approx(expected[0], rel=0.02)
    gain, expected_gain = (run[:4].mean() - run[-4:].mean() for run in (losses, expected))
    assert expected_gain > 0 and gain == pytest.approx(expected_gain, rel=0.25)
    assert len(predictions) == len(written) > 0
    trainer.model.restore(trainer.model.state())
    trainer.restore(trainer.state())
    assert np.isfinite(float(next(trainer.round_steps(1))))


def on_each_device(monkeypatch, work):
    found = []
    for device in ("cpu", DEVICE):
        monkeypatch.setenv("FEDAIM_DEVICE", device)
        found.append(work())
    return found


def learner_of(plan):
    member = plan.clients[0]
    dataset, features = load_dataset(member), open_features(plan, [member])[member.name]
    facts, batches = features.prepare(dataset), Batches.of(dataset, "train", features.cache)
    return Learner(plan, member, new_model(plan, member, batches, facts).to(devices.pick_device()), dataset, features)


@pytest.mark.parametrize("task", ["labels", "captioning", "vqa", "phrases"])
@pytest.mark.parametrize("terms", [summed_terms, bounded_terms])
def test_the_concept_map_and_the_end_of_a_run_follow_the_cpu(tmp_path, monkeypatch, task, terms):
    """Labels and reports have no steps, so this is all of their training."""
    if task == "captioning":
        pytest.importorskip("negspacy")
    if task in ("labels", "captioning"):
        plan = federation_from(federation_of([write_films(tmp_path / "a", 0, 120)], task), {"model.width": 32})
    else:
        file = write_demo(tmp_path, {"a": task.replace("phrases", "captioning")}, scene_count=40)
        plan = load_federation(file, {"topology": "hfl", "model.width": 32})

    def work():
        learner = learner_of(plan)
        model, train, memory = learner.model, learner.batches("train"), {}
        teacher = model.map_teacher(train)
        weights = {f"concept_map.{name}": t.cpu().numpy().copy() for name, t in teacher.concept_map.named_parameters()}
        for _ in range(3):
            teacher.load(weights := map_step(weights, teacher.terms(), memory))
        sent = terms(teacher.concept_map, teacher.examples, *[len(train)] * (terms is summed_terms))
        model.calibrate(train, learner.curve)
        calibration = Calibration.fitted(model, SiteData(learner.dataset, learner.features.cache, train))
        return sent["concept_map.weight"], calibration.of_all(model, learner.batches("test"))

    (expected, written), (found, said) = on_each_device(monkeypatch, work)
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)
    assert len(said) == len(written) and all(0 <= one.confidence <= 1 for one in said)


def test_an_open_clip_backbone_follows_the_cpu(tmp_path, monkeypatch):
    pytest.importorskip("open_clip")
    from tests.models.tiny_open_clip import write_open_clip

    settings, picture = (
        FeatureSettings(backbone=str(write_open_clip(tmp_path / "clip"))),
        Image.linear_gradient("L").convert("RGB"),
    )
    expected, found = on_each_device(monkeypatch, lambda: open_backbone(settings).extract([picture]))
    np.testing.assert_allclose(found, expected, atol=0.02)
