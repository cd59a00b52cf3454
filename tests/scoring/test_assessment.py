import numpy as np
import pytest

from fedaim.data.samples import Sample
from fedaim.eval.assessment import assess, group_numbers
from fedaim.eval.comparison import gain_interval
from fedaim.eval.intervals import interval_of
from fedaim.eval.predictions import score
from fedaim.eval.results import Assessment, ClientResult
from fedaim.eval.scores import Scores
from fedaim.eval.task import Scoring
from fedaim.tasks.vqa import guess_without_images


def assessed(task, test, each, train=()):
    floor = score(task, test, ["x"] * len(test), Scoring(floor_from=train)).floor if task == "vqa" else None
    return assess(task, test, Scores(each=each, floor=floor))


def asked(question, answer, image="a.png", **more):
    return Sample(0, image, (answer,), question, **more)


TRAIN = [asked("Is it a CT?", "Yes")] * 6 + [asked("Is there a mass?", "no")] * 5
TRAIN += [asked("Which plane?", "axial")] * 7 + [asked("Is there air?", "maybe")]


def test_the_floor_answers_as_the_most_alike_training_questions_were_answered():
    questions = ["is it an MRI?", "IS THERE fluid?", "Which organ?", "Is anything odd?", "Where?"]
    assert guess_without_images(TRAIN, questions) == ["yes", "no", "axial", "yes", "axial"]


def test_closed_and_open_questions_are_scored_apart_each_with_its_floor():
    test = [asked("Is it a CT?", "yes"), asked("Is it a CT?", "No."), asked("Which plane?", "coronal", "b.png")]
    test.append(asked("Which plane: axial or coronal?", "axial", "b.png", answer_type="CLOSED"))
    found = assessed("vqa", test, [100, 100, 100, 0], TRAIN)
    closed, opened = found.questions["closed"], found.questions["open"]
    assert found.floor == 50
    assert (closed.samples, closed.images, closed.score, closed.floor) == pytest.approx((3, 2, 200 / 3, 200 / 3))
    assert (opened.samples, opened.score, opened.floor, opened.ci95) == (1, 100, 0, None)


def test_an_interval_counts_images_and_not_questions():
    right = np.arange(400) % 2 * 100
    assert interval_of([(3 * score, 3) for score in right]) == pytest.approx((45.1, 54.9), abs=0.4)  # 1.96 x 50 / 20
    assert interval_of([(100, 1), (300, 3)]) is None


@pytest.mark.parametrize(
    ("images", "floor", "expected"), [(400, 40, []), (40, 10, ["only 40 images"]), (400, 47, ["not clearly above"])]
)
def test_a_small_test_split_and_a_score_near_the_floor_are_pointed_out(images, floor, expected):
    facts = {"name": "a", "task": "vqa", "decoder": "butd", "images": {}, "rounds": [], "test": {"accuracy": 50}}
    by_image = [(100 * (i % 2), 1) for i in range(images)]
    cautions = ClientResult(**facts, by_image=by_image, assessment=Assessment(floor=floor)).cautions
    assert len(cautions) == len(expected) and all(map(str.__contains__, cautions, expected))


def test_one_patients_images_count_as_one():
    test = [Sample(i, f"{i}.png", ("a scan",), group=f"patient {i // 16}", columns={"ward": "A"}) for i in range(1600)]
    each = [100 * (i // 16 % 2) for i in range(1600)]
    facts = {"name": "a", "task": "vqa", "decoder": "butd", "images": {}, "rounds": [], "groups": group_numbers(test)}
    result = ClientResult(**facts, test={"accuracy": 50}, by_image=[(score, 1) for score in each])
    nothing = ClientResult(**facts, test={"accuracy": 0}, by_image=[(0, 1)] * 1600)
    slice_ = assessed("captioning", test, each).columns["ward"]["A"]
    for interval in (result.interval, slice_.ci95, gain_interval([result], [nothing])):
        assert interval == pytest.approx((40.2, 59.8), abs=1.3)  # 1.96 x 50 / sqrt(100)


def test_every_column_that_sorts_the_samples_gets_its_scores():
    kinds = ["CT", "CT", "MRI", "MRI", "MRI", ""]
    test = [
        Sample(i, f"{i}.png", ("a scan",), columns={"Modality": kind, "url": f"u{i}"}) for i, kind in enumerate(kinds)
    ]
    found = assessed("captioning", test, [10, 30, 0, 0, 90, 7])
    scores = {value: (part.samples, part.score) for value, part in found.columns["Modality"].items()}
    assert scores == {"(blank)": (1, 7), "CT": (2, 20), "MRI": (3, 30)}
    assert list(found.columns) == ["Modality"] and found.too_varied == ["url"] and found.floor is None


def test_without_training_questions_no_image_lends_its_own_answer_to_the_floor():
    test = [asked("Which organ?", f"organ {i}", f"{i}.png") for i in range(10)] * 2
    assert assessed("vqa", test, [0] * 20).floor == 0
    assert assessed("vqa", [asked("Which organ?", "lung", f"{i}.png") for i in range(10)], [0] * 10).floor == 100
