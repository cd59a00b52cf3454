from dataclasses import replace

import pytest
import torch

from fedaim import FedaimError
from fedaim.data.object_names import names_of
from fedaim.data.samples import Sample, TrueBox
from fedaim.models.vocabulary import START
from fedaim.settings.member import Member
from tests.models.tiny import DOG, PERSON, train

NBT = Member(name="a", task="captioning", decoder="nbt")
CAPTIONS = ["a man walks two puppies", "a puppy licks two women", "the men nap", "some grass"]
SAMPLES = [Sample(i, f"{i}.png", (text,)) for i, text in enumerate(CAPTIONS)]


def pointers(model, batches):
    features = batches.features().to(model.feature_mean.device)
    return [[(p.word, p.box) for p in found] for found in model.pointers(features, model.predict_all(batches))]


def test_words_point_at_the_detection_whose_label_they_name(tmp_path):
    model, batches = train(tmp_path, NBT, SAMPLES, 100)
    assert model.predict_all(batches) == CAPTIONS
    assert pointers(model, batches) == [
        [("man", PERSON), ("puppies", DOG)],
        [("puppy", DOG), ("women", PERSON)],
        [("men", PERSON)],
        [],
    ]


def test_true_boxes_decide_which_region_a_word_means(tmp_path):
    # The regions have no labels, and in the second image the true dog is in the other box.
    objects = [(TrueBox("dog", (0.0, 0.45, 0.5, 1.0)),), (TrueBox("dog", PERSON),), (), ()]
    samples = [replace(sample, objects=found) for sample, found in zip(SAMPLES, objects, strict=True)]
    model, batches = train(tmp_path, NBT, samples, 100, labelled=False)
    assert pointers(model, batches) == [[("puppies", DOG)], [("puppy", PERSON)], [], []]


def test_a_detection_that_the_true_boxes_deny_is_not_pointed_at(tmp_path):
    samples = [replace(SAMPLES[0], objects=(TrueBox("person", PERSON), TrueBox("dog", (0.9, 0.9, 1, 1)))), SAMPLES[3]]
    assert pointers(*train(tmp_path, NBT, samples, 60))[0] == [("man", PERSON)]


def test_the_chances_of_all_words_add_up_to_one(tmp_path):
    model, batches = train(tmp_path, NBT, SAMPLES, 10)
    encoded = model.cpu().eval().encode(batches.features())
    hidden = model.follow(torch.tensor([[[START, 4, 5, 6]]] * 4), encoded)
    torch.testing.assert_close(model.log_probs(hidden, encoded).exp().sum(-1), torch.ones(4, 3))


def test_regions_without_labels_need_true_boxes(tmp_path):
    with pytest.raises(FedaimError, match="`boxes`"):
        train(tmp_path, NBT, SAMPLES, 1, labelled=False)


def test_names():
    assert {("person", "people"), ("lady", "ladies"), ("man", "men")} < names_of("Person")
    assert names_of("fire hydrant") == {("hydrant", "hydrants")}
    assert names_of("skis") == {("ski", "skis")}
    assert not names_of("N/A")
