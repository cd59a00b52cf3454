"""Sites join, leave, return, gain and lose files and relabel splits. What is stated is set beside what happened."""

import random
from collections import defaultdict
from dataclasses import dataclass
from itertools import count

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from fedaim.clients.privacy import epsilon
from fedaim.clients.site import Site
from fedaim.settings.schema import PrivacySettings
from tests.federation.clinics import ORDER, pages_of, result_of, run, write_site

TIDY = ("gain a patient", "gain a visit", "gain a view", "withdraw", "relabel")
UNTIDY = ("borrow", "ignore patients")  # these can put what is trained on into a held-out split
KEPT = 4  # the first rows stay, so that every split has one


@dataclass
class Step:
    changes: dict  # by site, of those that take part
    noise: float = 5
    from_file: bool = False


class World:
    def __init__(self, folder, seed):
        self.folder, self.rng, self.numbers = folder, random.Random(seed), count(1)
        self.rows = {name: [self.row(split) for split in ORDER * 2] for name in "abc"}
        self.trained, self.patients_trained, self.draws = set(), set(), defaultdict(list)
        self.sites, self.may_leak, self.is_known = {}, False, True

    def row(self, split, patient=None):
        return {"image": [n := next(self.numbers)], "split": split, "patient": patient or f"p{n}"}

    def change(self, name, how):
        rows, one = self.rows[name], self.rng.choice(self.rows[name])
        if how == "gain a patient":
            rows.append(self.row(self.rng.choice(ORDER)))
        elif how == "gain a visit":
            rows.append(self.row(self.rng.choice(ORDER), self.rng.choice(rows[KEPT:] or [self.row("")])["patient"]))
        elif how == "gain a view":
            one["image"].append(next(self.numbers))
        elif how == "withdraw" and rows[KEPT:]:
            rows.pop(self.rng.randrange(KEPT, len(rows)))
        elif how == "relabel":
            labels = {row["patient"]: self.rng.choice(ORDER) for row in rows}
            labels |= zip((row["patient"] for row in rows), self.rng.sample(ORDER, KEPT), strict=False)
            for row in rows:
                row["split"] = labels[row["patient"]]
        elif how == "borrow":
            theirs = self.rng.choice(self.rows[self.rng.choice([other for other in "abc" if other != name])])
            if not any(theirs["image"][0] in row["image"] for row in rows):
                rows.append(self.row(self.rng.choice(ORDER)) | {"image": theirs["image"][:1]})

    def take(self, number, step):
        for name, changes in step.changes.items():
            for how in changes:
                self.change(name, how)
            column = "patient_id" if "ignore patients" in changes else "group"
            rows = [{"image": r["image"], "split": r["split"], column: r["patient"]} for r in self.rows[name]]
            write_site(self.folder, name, rows)
            self.may_leak |= not set(changes) <= set(TIDY)
        old = f"r{number - 1}" + "/server/aimnet.safetensors" * step.from_file if number else None
        self.is_known &= not (old and step.from_file)
        noise = {"privacy.clip": 1, "privacy.noise": step.noise} if step.noise else {}
        run(self.folder, f"r{number}", step.changes, old, noise)
        for name in step.changes:
            self.check_splits(self.folder / f"r{number}", name)
            self.check_epsilon(self.folder / f"r{number}", name)

    def contents(self, site, *splits):
        """The numbers of its pictures in those splits, and their patients."""
        images = [image for split in splits for image in site.learner.dataset.images(split)]
        numbers = {int(file.removesuffix(".png")) for image in images for file in image.split(" | ")}
        return numbers, {row["patient"] for row in self.rows[site.member.name] if numbers & set(row["image"])}

    def saw_round(self, site):
        numbers, patients = self.contents(site, "train")
        self.trained, self.patients_trained = self.trained | numbers, self.patients_trained | patients
        self.sites[site.member.name] = site
        self.draws[site.member.name].append((site.agreement.privacy.noise, 1))

    def check_splits(self, out, name):
        numbers, patients = self.contents(self.sites[name], "val", "test")
        has_leaked = numbers & self.trained or patients & self.patients_trained
        warnings = result_of(out, name)["warnings"]
        if self.is_known and not self.may_leak:
            assert not has_leaked and not warnings
        elif has_leaked:
            assert warnings and all(warning in page for page in pages_of(out, name) for warning in warnings)

    def check_epsilon(self, out, name):
        stated, spent = result_of(out, name)["epsilon"], epsilon(PrivacySettings(), 0, self.draws[name])
        if stated is None:
            assert not self.is_known or spent == float("inf")
        else:
            assert stated >= spent * (1 - 1e-9)


def follow(folder, steps, seed):
    world, train = World(folder, seed), Site._train
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Site, "_train", lambda site, *request: (world.saw_round(site), train(site, *request)))
        for number, step in enumerate(steps):
            world.take(number, step)


def test_one_sequence(tmp_path):
    steps = [
        Step({"a": ["gain a visit"], "b": []}),
        Step({"b": ["withdraw", "relabel"], "c": []}, noise=8),
        Step({"a": ["relabel", "gain a view", "gain a visit"], "c": ["gain a patient"]}),
    ]
    follow(tmp_path, steps, 0)


@st.composite
def sequences(draw):
    kinds = st.sampled_from(draw(st.sampled_from([TIDY, TIDY + UNTIDY])))
    changes = st.dictionaries(st.sampled_from("abc"), st.lists(kinds, min_size=1, max_size=4), min_size=1)
    step = st.builds(Step, changes, st.sampled_from([5, 5, 5, 8, 8, 0]), st.sampled_from([False] * 9 + [True]))
    return draw(st.lists(step, min_size=3, max_size=5))


@pytest.mark.slow
@settings(max_examples=30, phases=[Phase.generate])  # shrinking would take hundreds of runs
@given(sequences(), st.integers(0, 1000))
def test_nothing_held_out_is_trained_on_in_silence_and_no_epsilon_is_too_low(tmp_path_factory, steps, seed):
    follow(tmp_path_factory.mktemp("runs"), steps, seed)
