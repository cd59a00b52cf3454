"""Which weights a site keeps: the last average, an earlier round, its own fine-tuning, or its run alone."""

from itertools import count

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedaim
from fedaim.data.demo import write_demo
from fedaim.eval.results import ClientResult
from fedaim.training import final_model
from fedaim.training.choice import ModelChoice
from fedaim.training.validation import Validated
from tests.support import TINY, as_flags, server_weights

WEIGHT = "aimnet.visual.whole.weight"


def scored(right, images):
    """The first `right` of so many images get full marks."""
    return Validated(100 * right / images, np.array([(100.0 * (i < right), 1) for i in range(images)]))


def result_of(run, site):
    return ClientResult.load(run / f"state/{site}.json")


@pytest.mark.parametrize(
    ("better", "worse", "images", "is_clear"),
    [(11, 9, 19, False), (18, 9, 19, True), (4, 0, 4, False), (9, 9, 19, False)],
)
def test_a_few_images_more_are_no_clear_lead(better, worse, images, is_clear):
    assert scored(better, images).clearly_beats(scored(worse, images)) == is_clear
    assert not scored(worse, images).clearly_beats(scored(better, images))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("pair"), dict.fromkeys("ab", "vqa"), scene_count=120)


SHORT = {**TINY, "topology": "hfl", "rounds": 2, "training.validate_every": 1, "training.home_rounds": 0}


@pytest.mark.parametrize(("keep", "early", "kept"), [("last", 11, 2), ("last", 18, 1), ("best", 11, 1)])
def test_an_early_round_must_clearly_beat_the_final_average(pair, monkeypatch, tmp_path, keep, early, kept):
    first = {}

    def validate(choice):
        weights = choice.model.weights()[f"shared.{WEIGHT}"]
        return scored(early if np.array_equal(first.setdefault(choice, weights), weights) else 9, 19)

    monkeypatch.setattr(ModelChoice, "validate", validate)
    fedaim.run(pair, tmp_path, overrides={**SHORT, "training.keep": keep})
    saved = load_file(tmp_path / "clients/a/model.safetensors")[f"shared.{WEIGHT}"]
    assert result_of(tmp_path, "a").best_round == kept
    assert np.array_equal(saved, server_weights(tmp_path)[f"all/{WEIGHT}"] if kept == 2 else next(iter(first.values())))


# The server's step is so large that it ruins the shared weights.
RUINED = {**SHORT, "training.steps": 25, "training.batch_size": 8, "training.learning_rate": 0.01}
RUINED |= {"clients.*.share_decoder": True, "strategy.learning_rate": 30, "training.validate_every": 2}


def test_a_site_that_is_clearly_better_off_alone_keeps_that_model_and_is_told(pair, cli, tmp_path):
    flags = as_flags({key: value for key, value in RUINED.items() if key != "training.fall_back"})
    outcome = cli("compare", pair, "--out", tmp_path, "--seeds", 1, "--quick", "--jobs", 1, *flags)
    assert outcome.code == 0 and "a is clearly better off alone" in outcome.err
    federated, alone = tmp_path / "runs/seed-0/federated", tmp_path / "runs/seed-0/alone/a"
    assert result_of(federated, "a").kept_alone and result_of(federated, "a").test == result_of(alone, "a").test
    assert len({(run / "clients/a/model.safetensors").read_bytes() for run in (federated, alone)}) == 1
    assert not (federated / "runs").exists()  # the comparison's own arm served
    assert "better off alone" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("loss_falls", [True, False])
def test_fine_tuning_at_home_stays_only_if_score_and_loss_both_improve(pair, monkeypatch, tmp_path, loss_falls):
    scores, losses = count(), count(step=-1 if loss_falls else 1)
    monkeypatch.setattr(ModelChoice, "validate", lambda choice: scored(next(scores), 100))
    monkeypatch.setattr(final_model, "validation_loss", lambda *_: next(losses))
    fedaim.run(pair, tmp_path, overrides={**SHORT, "training.home_rounds": 1})
    saved = load_file(tmp_path / "clients/a/model.safetensors")[f"shared.{WEIGHT}"]
    assert result_of(tmp_path, "a").fine_tuned == loss_falls
    assert np.array_equal(saved, server_weights(tmp_path)[f"all/{WEIGHT}"]) != loss_falls


def test_a_run_trains_a_small_site_alone_too_and_keeps_the_federations_model_if_in_doubt(pair, tmp_path):
    fedaim.run(pair, tmp_path, overrides={key: value for key, value in SHORT.items() if key != "training.fall_back"})
    assert result_of(tmp_path / "runs/alone/a", "a").test and not result_of(tmp_path, "a").kept_alone
