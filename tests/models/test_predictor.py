import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedaim.data.samples import Sample
from fedaim.models.blending import blend
from fedaim.settings.member import Member
from tests.models.tiny import train, trained_from_scratch, untrained

CONCEPTS = torch.tensor([3, 0, 0, 1, 3, 2])  # of six outputs; 3 stands for none


def random_log_probs(seed):
    torch.manual_seed(seed)
    return torch.randn(4, 6).mul(4).log_softmax(-1), torch.randn(4, 3).mul(4).log_softmax(-1)


@given(st.integers(0, 10**6), st.floats(0, 1), st.floats(0, 1))
def test_blending_moves_chances_only_between_concepts(seed, own_power, predicted_power):
    own, predicted = random_log_probs(seed)
    blended = blend(own, CONCEPTS, predicted, own_power, predicted_power)
    torch.testing.assert_close(blended.exp().sum(1), torch.ones(4))
    assert torch.equal(blended[:, CONCEPTS == 3], own[:, CONCEPTS == 3])
    torch.testing.assert_close(blended[:, 1] - blended[:, 2], own[:, 1] - own[:, 2])  # two forms of one word


@given(st.integers(0, 10**6))
def test_blending_runs_from_the_decoders_choice_to_the_predictors(seed):
    own, predicted = random_log_probs(seed)
    torch.testing.assert_close(blend(own, CONCEPTS, predicted, 1, 0), own)
    chances = blend(own, CONCEPTS, predicted, 0, 1).exp()
    by_concept = torch.stack([chances[:, concept == CONCEPTS].sum(1) for concept in range(3)], dim=1)
    torch.testing.assert_close(by_concept / by_concept.sum(1, keepdim=True), predicted.exp())


def test_a_word_that_the_decoder_rules_out_stays_ruled_out():
    own = torch.tensor([[0.5, 0.25, 0, 0, 0, 0.25], [1, 0, 0, 0, 0, 0]]).log()
    blended = blend(own, CONCEPTS, torch.tensor([[0.1, 0.8, 0.1]] * 2).log(), 0.25, 0.75)
    torch.testing.assert_close(blended, own)


@pytest.mark.parametrize("decoder", trained_from_scratch("captioning"))
def test_a_captioner_can_leave_the_choice_and_order_of_concepts_to_the_predictor(tmp_path, decoder):
    member = Member(name="a", task="captioning", decoder=decoder)
    texts = ["see dog and red", "see red and dog"]
    teacher, _ = train(tmp_path, member, [Sample(i, f"{i}.png", (text,)) for i, text in enumerate(texts)], 120)
    model, batches = train(tmp_path, member, [Sample(i, f"{i}.png", tuple(texts)) for i in range(2)], 60)
    model.shared.predictor.load_state_dict(teacher.shared.predictor.state_dict())
    with torch.no_grad():  # the predictor reads the teacher's detector, too
        model.shared.detector.load_state_dict(teacher.shared.detector.state_dict())
    for swapped in (False, True):
        model.predictor_weight.fill_(0.75)
        features = batches.features().flip(0) if swapped else batches.features()
        assert model.eval().predict(features.to(model.predictor_weight.device), []) == (
            texts[::-1] if swapped else texts
        )


def test_an_answerer_follows_a_predictor_that_captions_taught(tmp_path):
    words = ["dog", "red"]
    captions = [Sample(i, f"{i}.png", (f"a {word}",)) for i, word in enumerate(words)]
    teacher, _ = train(tmp_path, Member(name="a", task="captioning"), captions, 120)
    questions = [Sample(i, f"{i}.png", tuple(words), "what?") for i in range(2)]
    model, batches = train(tmp_path, Member(name="b", task="vqa"), questions, 30)
    assert not model.shared.predictor.meaning.weight.any()  # answers teach it nothing
    model.shared.predictor.load_state_dict(teacher.shared.predictor.state_dict())
    encoded, asked = model.eval().encode(batches.features().to(model.predictor_weight.device)), [["what?"]] * 2
    right = [0, 1], [model.spec.answers.index(word) for word in words]
    assert model.log_probs(encoded, asked).exp()[right].max() < 0.8
    model.predictor_weight.fill_(0.75)
    assert model.log_probs(encoded, asked).exp()[right].min() > 0.9


def test_captions_with_no_listed_word_leave_the_predictor_finite(tmp_path):
    trainer = untrained(tmp_path, Member(name="a", task="captioning"), [Sample(0, "0.png", ("nichts hier",))], 20)
    trainer.run_round(1)
    trainer.model.predictor_weight.fill_(0.5)
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())
    assert trainer.model.predict_all(trainer.batches) == ["nichts hier"]
