"""What each partner adds to each site's validation score."""

import csv
import json
import random

import numpy as np
import pytest

from fedaim.data.demo import write_demo
from fedaim.eval.comparison import Contribution
from tests.support import TINY, as_flags

SETTINGS = TINY | {"topology": "hfl", "rounds": 8, "training.validate_every": 8, "training.steps": 1}


def shuffle_answers(path):
    rows = list(csv.DictReader(path.read_text().splitlines()))
    answers = random.Random(0).sample([row["answer"] for row in rows], len(rows))
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"answer": answer} for row, answer in zip(rows, answers, strict=True))


def test_a_partner_whose_answers_are_shuffled_adds_least_at_every_site(cli, tmp_path):
    file = write_demo(tmp_path, dict.fromkeys("abc", "vqa"), scene_count=120)
    shuffle_answers(tmp_path / "c/questions_train.csv")
    flags = "--seeds", 1, "--quick", "--jobs", 1, "--contributions", *as_flags(SETTINGS)
    outcome = cli("compare", file, "--out", tmp_path / "out", *flags)
    assert outcome.code == 0 and "95% interval" in outcome.out, outcome.err
    found = json.loads((tmp_path / "out/compare.json").read_text())["clients"]
    for site, honest in ("ab", "ba"):
        given = found[site]["contributions"]
        assert given.keys() == {honest, "c"} and given["c"]["change"] < given[honest]["change"] > 0
        assert all(one["ci95"][0] <= one["change"] <= one["ci95"][1] for one in given.values())
    assert (tmp_path / "out/summary.html").read_text().count('aria-label="c adds') == 2


def test_without_a_shared_map_it_is_refused_before_any_training(cli, federation, tmp_path):
    flags = "--contributions", *as_flags(TINY | {"model.concept_map": False})
    assert "no two sites share one" in cli("compare", federation, "--out", tmp_path / "out", *flags).error
    assert not (tmp_path / "out").exists()


def test_few_patients_give_a_change_and_no_interval():
    with_partner, without = np.array([[200.0, 2]] * 12), np.array([[100.0, 2]] * 12)
    assert Contribution.of(with_partner, without, []) == Contribution(50, pytest.approx((50, 50)))
    assert Contribution.of(with_partner, without, [0, 1, 2] * 4) == Contribution(50, None)
