"""A whole model family in one file. Run as a program, this file is `fedaim` with that family added."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn
from torch.nn import functional as F

import fedaim
from fedaim.cli.main import main
from fedaim.data.demo import write_demo
from fedaim.models.seam import Arm, Family, LocalModel
from fedaim.settings import catalog
from fedaim.training.trainer import Trainer
from tests.deployment.processes import deploy_pair
from tests.support import OPEN, as_flags, scores_and_models, server_weights


class Toy(LocalModel):
    """A frozen trunk, a layer that all toys share, and a classifier over the site's own answers."""

    tasks, frozen = ("vqa",), ("trunk.",)

    def __init__(self, answers, width):
        super().__init__()
        torch.manual_seed(0)
        self.answers, self.width = answers, width
        self.trunk = nn.Linear(768, 64).requires_grad_(False)
        self.common, self.head = nn.Linear(64, width), nn.Linear(width, len(answers))

    def logits(self, features, groups):
        hidden = self.common(self.trunk(features.mean_frame()[:, 0].float())).tanh()
        return self.head(hidden).repeat_interleave(torch.tensor([len(group) for group in groups]), dim=0)

    def loss(self, features, groups):
        targets = [self.answers.index(sample.references[0]) for group in groups for sample in group]
        return F.cross_entropy(self.logits(features, groups), torch.tensor(targets))

    def predict(self, features, groups, quick=False):
        return [self.answers[i] for i in self.logits(features, groups).argmax(-1).tolist()]

    def description(self):
        return {"answers": self.answers, "width": self.width}


class ToyFamily(Family):
    arms = {"narrow": Arm({"width": 8})}  # noqa: RUF012

    def build(self, plan, member, train, facts):
        return Toy(sorted({sample.references[0] for sample in train.samples}), plan.model.width)

    def rebuild(self, description, source):
        return Toy(description["answers"], description["width"])


COMMON = catalog.OwnPart("common layer", "common.", "The colours of the site's images.", opt_in=False)
TOY = catalog.Decoder("toy", ("vqa",), f"{__name__}:ToyFamily", on_aimnet=False, parts=(COMMON,))
SETTINGS = {**OPEN, "topology": "hfl", "clients.*.decoder": "toy", "training.steps": 8, "training.learning_rate": 0.03}


@pytest.fixture(scope="module", autouse=True)
def registered():
    catalog.register(TOY)
    yield
    del catalog.DECODERS["toy"]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("data"), {"a": "vqa", "b": "vqa"}, scene_count=20)


@pytest.fixture(scope="module")
def run(file, registered, tmp_path_factory):
    fedaim.run(file, out := tmp_path_factory.mktemp("run"), overrides=SETTINGS)
    return out


def test_it_trains_and_loads_and_its_trunk_is_never_stored(file, run):
    rounds = json.loads((run / "metrics.json").read_text())["clients"]["a"]["rounds"]
    assert rounds[-1]["loss"] < rounds[0]["loss"]
    image, question, _ = (file.parent / "a/questions_test.csv").read_text().splitlines()[1].split(",")
    saved = json.loads((run / "clients/a/predictions.json").read_text())[0]["answer"]
    assert fedaim.load_model(run / "clients/a").ask(file.parent / "a/images" / image, question) == saved
    stored = [name for path in run.rglob("*.safetensors") for name in load_file(path)]
    assert "head.weight" in stored and not any("trunk" in name for name in stored)


def test_only_its_own_part_passes_the_filter_and_the_audit_explains_it(cli, file, run, replies, tmp_path):
    fedaim.run(file, tmp_path, overrides={**SETTINGS, "rounds": 1})
    assert {name for _, reply in replies for name in reply.content["arrays"]} == {"common.weight", "common.bias"}
    assert COMMON.reveals in cli("audit", run, "--json").out


def test_it_resumes(file, run, monkeypatch, tmp_path):
    run_round = Trainer.run_round
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "run_round", lambda self, n: 1 / 0 if (self.name, n) == ("b", 2) else run_round(self, n))
        fedaim.run(file, tmp_path, overrides=SETTINGS)
    fedaim.run(file, tmp_path, overrides=SETTINGS)
    assert scores_and_models(tmp_path) == scores_and_models(run)


@pytest.mark.slow
def test_it_is_compared_with_arms_of_its_own_and_jobs_change_no_score(cli, file, tmp_path):
    for jobs in "12":
        outcome = cli("compare", file, *as_flags(SETTINGS), "--seeds", 1, "--jobs", jobs, "--out", tmp_path / jobs)
        assert outcome.code == 0, outcome.err
    assert {path.name for path in (tmp_path / "2/runs/seed-0").iterdir()} == {"narrow", "alone", "federated", "pooled"}
    for path in [tmp_path / "1/compare.json", *tmp_path.glob("1/**/model.safetensors")]:
        assert path.read_bytes() == (tmp_path / "2" / path.relative_to(tmp_path / "1")).read_bytes()


def test_it_federates_beside_sites_on_aimnet(tmp_path):
    file = write_demo(tmp_path, dict.fromkeys("abcd", "vqa"), scene_count=10)
    mixed = {**OPEN, "topology": "hfl", "rounds": 1, "clients.a.decoder": "toy", "clients.c.decoder": "toy"}
    fedaim.run(file, tmp_path / "run", overrides=mixed)
    groups = {name.split("/")[0] for name in server_weights(tmp_path / "run")}
    assert groups == {"all", "concepts", "vqa", "vqa-toy-common layer"}


@pytest.mark.slow
def test_it_is_deployed(file, run, tmp_path):
    served = deploy_pair(file, tmp_path, SETTINGS, "tests.federation.test_toy_family")
    there, here = server_weights(served), server_weights(run)
    assert there.keys() == here.keys() and all(np.array_equal(there[name], here[name]) for name in here)


if __name__ == "__main__":
    catalog.register(TOY)
    main()
