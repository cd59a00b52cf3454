import json
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.cider.cider import Cider

import fedaim
from fedaim.data.samples import Sample
from fedaim.eval.cider_reward import CiderReward
from fedaim.eval.predictions import validation_scores
from fedaim.models.captioning.self_critical import self_critical_stage
from fedaim.models.seam import Schedule
from fedaim.models.text.subwords import SubwordVocabulary
from fedaim.models.vocabulary import END, PAD, SPECIALS, START
from fedaim.settings.member import Member
from fedaim.training.trainer import Trainer
from tests.models.tiny import untrained
from tests.support import TINY, scores_and_models

TEXT = st.lists(st.sampled_from("abcde"), min_size=1, max_size=9).map(tuple)


@given(st.lists(st.tuples(TEXT, st.lists(TEXT, min_size=1, max_size=3)), min_size=2, max_size=5))
def test_the_reward_is_pycocoevalcaps_cider(images):
    reward = CiderReward([references for _, references in images])
    truth = {i: [" ".join(text) for text in references] for i, (_, references) in enumerate(images)}
    _, expected = Cider().compute_score(truth, {i: [" ".join(said)] for i, (said, _) in enumerate(images)})
    assert [reward([said], references)[0] for said, references in images] == pytest.approx(expected.tolist())


@pytest.mark.parametrize("decoder", ["spatial", "nbt", "transformer"])
def test_it_prefers_the_telling_caption_to_the_commonest(tmp_path, decoder):
    # Likelihood favours the caption that every image has twice; CIDEr gives it nothing.
    samples = [
        Sample(i, f"{i}.png", ("a photo", "a photo", f"the {thing}")) for i, thing in enumerate(["dog", "cat", "bus"])
    ]
    first = untrained(tmp_path, Member(name="a", task="captioning", decoder=decoder), samples, 40)
    first.run_round(1)
    model, batches = first.model, first.batches
    assert model.predict_all(batches, quick=True) == ["a photo"] * 3
    Trainer(
        "a", first.plan, model, batches, Schedule(16, 20, 1, 1), stage=self_critical_stage(model, batches, 1)
    ).run_round(1)
    assert model.predict_all(batches, quick=True) == ["the dog", "the cat", "the bus"]
    assert validation_scores("captioning", samples, model.predict_all(batches)).values["CIDEr"] > 0


def test_a_caption_spelled_in_subwords_earns_what_its_words_do(tmp_path):
    captions = ["small left pneumothorax", "clear lungs", "large heart"]
    samples = [Sample(i, f"{i}.png", (caption,)) for i, caption in enumerate(captions)]
    trainer = untrained(tmp_path, Member(name="a", task="captioning", decoder="spatial"), samples, 1)
    model, (features, groups) = trainer.model, trainer.batches.take([0])
    parts = ["small", "left", "pneumo", "##thorax"]
    model.vocabulary = SubwordVocabulary(parts + ["unused"] * (len(model.vocabulary) - len(SPECIALS) - len(parts)))
    whole = [START, *model.vocabulary.encode(captions[0]), END]
    short = [*whole[:3], END, PAD, PAD]
    model.search = lambda *_: torch.tensor([[whole, short]], device=model.device)
    earned, reward = [], CiderReward.__call__
    with patch.object(CiderReward, "__call__", lambda *given: earned.extend(reward(*given)) or earned):
        self_critical_stage(model, trainer.batches, 1).loss(features.to(model.device), groups)
    assert earned[0] == pytest.approx(10) and earned[1] < 5


def test_the_stage_resumes_and_sends_nothing(federation, finished_run, tmp_path, monkeypatch):
    overrides = {**TINY, "training.self_critical_rounds": 4}
    fedaim.run(federation, tmp_path / "whole", overrides=overrides)
    run_round, rounds = Trainer.run_round, []

    def interrupted(trainer, number):
        if trainer.rounds == 4:
            rounds.append(number)
            if rounds == [1, 2, 3]:
                raise KeyboardInterrupt
        return run_round(trainer, number)

    monkeypatch.setattr(Trainer, "run_round", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fedaim.run(federation, tmp_path / "parts", overrides=overrides)
    fedaim.run(federation, tmp_path / "parts", overrides=overrides)
    assert rounds == [1, 2, 3, 3, 4, 1, 2, 3, 4]
    assert scores_and_models(tmp_path / "parts") == scores_and_models(tmp_path / "whole")
    with_stage, without = (
        json.loads((run / "metrics.json").read_text())["clients"] for run in (tmp_path / "whole", finished_run)
    )
    assert with_stage["site-a"]["bytes_sent"] == without["site-a"]["bytes_sent"]
    assert with_stage["site-c"] == without["site-c"]
