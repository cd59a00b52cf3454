"""The shared concept map: what it is made of, that it equals the pooled one, and that it does a site no harm."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import fedaim
from fedaim.aimnet.concept_map import ConceptMap
from fedaim.aimnet.map_learning import WEIGHT, Examples, summed_terms
from fedaim.clients.site import Site
from fedaim.data.demo import write_demo
from fedaim.eval.results import ClientResult
from fedaim.models.listed_words import ListedWords, swayed
from tests.support import TINY, as_flags, server_weights

UNMASKED = TINY | {"privacy.secure_aggregation": False}


def map_messages(replies):
    return [
        (site, {name: array.data for name, array in reply.content["arrays"].items()})
        for site, reply in replies
        if reply.metadata.message_type == "train"
    ]


def rewrite(folder, change):
    """Every training caption, question and answer."""
    for path in folder.glob("*/captions_train.json"):
        stored = json.loads(path.read_text())
        for note in stored["annotations"]:
            note["caption"] = change(note["caption"])
        path.write_text(json.dumps(stored))
    for path in folder.glob("*/questions_train.csv"):
        rows = list(csv.DictReader(path.read_text().splitlines()))
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(row | {key: change(row[key]) for key in ("question", "answer")} for row in rows)


def test_no_unlisted_word_changes_a_bit_of_the_maps_messages(federation, replies, tmp_path):
    public = ListedWords((federation.parent / "concepts.txt").read_text().split(), 1)._public[0]

    def named(name):
        """Each word that is on no list becomes this name, and the name follows every text."""
        return lambda text: re.sub(r"[a-z]+", lambda w: w[0] if public.find_all(w[0]) else name, text) + f" {name}"

    sent = []
    for number, change in enumerate([named("okonkwo"), named("lindqvist"), lambda text: text.replace("red", "blue")]):
        copy = shutil.copytree(federation.parent, tmp_path / f"data{number}")
        rewrite(copy, change)
        replies.clear()
        fedaim.run(copy / federation.name, tmp_path / f"run{number}", overrides=UNMASKED)
        sent.append(map_messages(replies))
    assert len(sent[0]) == 3 * TINY["rounds"] and sent[0] == sent[1]
    assert all(same != other for same, other in zip(sent[0], sent[2], strict=True))  # a listed word does
    assert "okonkwo" in (tmp_path / "run0/clients/site-c/model.json").read_text()


def test_the_federated_map_is_the_pooled_one_masked_or_not(cli, tmp_path):
    file = write_demo(tmp_path, dict.fromkeys("abc", "vqa"), scene_count=20)
    settings = {"topology": "hfl", "rounds": 4, "clients.b.train_limit": 7}
    flags = "--seeds", 1, "--jobs", 1, *as_flags(TINY | settings)
    assert cli("compare", file, "--out", tmp_path / "masked", *flags).code == 0
    fedaim.run(file, tmp_path / "open", overrides=UNMASKED | settings)
    pooled = load_file(tmp_path / "masked/runs/seed-0/pooled/clients/a/model.safetensors")
    assert np.abs(pooled["shared.concept_map.weight"]).max() > 0.1
    for run, tolerance in ((tmp_path / "open", 1e-4), (tmp_path / "masked/runs/seed-0/federated", 5e-3)):
        for name, array in server_weights(run).items():
            np.testing.assert_allclose(array, pooled[name.replace("concepts/", "shared.")], atol=tolerance)


def test_three_sites_are_masked_by_default_and_every_page_says_which_holds(cli, finished_run, open_run, tmp_path):
    for run, said in ((finished_run, "only a sum over 3 or more sites: concept map"), (open_run, "Not masked, as")):
        assert cli("audit", run, "--out", tmp_path / "audit.html").code == 0
        assert said in (tmp_path / "audit.html").read_text() and said in (run / "summary.html").read_text()
    logged = [json.loads(line) for line in (finished_run / "audit/site-a.jsonl").read_text().splitlines()]
    assert not any(entry["tensors"] for entry in logged) and any(entry["masking"] for entry in logged)


def test_parts_with_too_few_sites_go_unmasked_beside_masked_ones(cli, federation, replies, tmp_path):
    outcome = cli("run", federation, "--out", tmp_path, *as_flags(TINY | {"rounds": 1, "model.average_stages": True}))
    assert "concept map, aimNet. Not masked, as fewer than 3 sites train it: mapping." in outcome.err
    seen = {name for _, reply in replies for record in reply.content.array_records.values() for name in record}
    assert seen and all(name.startswith("aimnet.mapping.") for name in seen)
    assert not any(site["problems"] for site in cli("audit", tmp_path, "--json").json["sites"].values())


@given(st.integers(0, 10**6), st.integers(1, 40), st.sampled_from([1e-6, 1.0, 1e4]))
def test_one_patients_term_is_no_longer_than_one_whatever_it_holds(seed, samples, size):
    torch.manual_seed(seed)
    concept_map = ConceptMap(feature_width=6, concepts=5, width=2)
    concept_map.uses.copy_(torch.rand(len(concept_map.uses)))
    concept_map.weight.copy_(size * torch.randn_like(concept_map.weight))
    words = torch.eye(len(concept_map.uses))[torch.randint(2, (samples,))].to_sparse()
    images, questions = size * torch.randn(1, 6).expand(samples, -1), torch.randn(samples, 6)
    is_asked, patients = torch.arange(samples) % 2 > 0, torch.zeros(samples, dtype=torch.long)
    terms = summed_terms(concept_map, [Examples(images, questions, is_asked, words, patients)], 1)
    assert all(np.linalg.norm(term) <= 1 + 1e-5 for term in terms.values())


def test_the_map_moves_answers_by_their_listed_words_and_leaves_the_wording_to_the_site():
    listed = ListedWords(["lung", "skull"], 4)
    shares = listed.shares([["lung, mediastinum"], ["Lungs"], ["skull"]])[:, :2]
    own, predicted = torch.tensor([[0.1, 0.2, 0.7]]).log(), torch.tensor([[0.9, 0.1]]).log()
    assert swayed(own, shares, predicted, torch.tensor(1.0)).exp()[0].tolist() == pytest.approx([0.3, 0.6, 0.1])
    assert swayed(own, shares, predicted, torch.tensor(0.0)).exp()[0].tolist() == pytest.approx([0.1, 0.2, 0.7])


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("trio"), dict.fromkeys("abc", "vqa"), scene_count=120)


def compared(cli, file, out, **changes):
    """With the default ending of a run, and enough test images for a verdict."""
    settings = TINY | {"topology": "hfl", "rounds": 6, "training.validate_every": 6} | changes
    assert cli("compare", file, "--out", out, "--seeds", 1, "--quick", "--jobs", 1, *as_flags(settings)).code == 0
    return json.loads((out / "compare.json").read_text())["clients"]


def test_no_site_is_said_to_gain_when_updates_are_clipped_to_nothing(cli, trio, tmp_path):
    found = compared(cli, trio, tmp_path, **{"privacy.clip": 1e-9})
    assert all(site["gain_ci95"] is not None and site["verdict"] != "gained" for site in found.values())
    assert "Joining paid off" not in (tmp_path / "report.html").read_text()


def test_both_arms_train_and_choose_alike(cli, trio, tmp_path):
    """With nothing shared, a site's federated model is its model alone."""
    found = compared(cli, trio, tmp_path, **{"model.concept_map": False})
    for name, site in found.items():
        arms = (
            tmp_path / f"runs/seed-0/{arm}/clients/{name}/model.safetensors" for arm in ("federated", f"alone/{name}")
        )
        assert len({path.read_bytes() for path in arms}) == 1 and site["gain_ci95"] == [0, 0]


@pytest.mark.slow
def test_a_ruined_federation_is_reported_as_a_loss(cli, trio, tmp_path):
    learning = {"rounds": 2, "training.steps": 25, "training.batch_size": 8, "training.learning_rate": 0.01}
    found = compared(cli, trio, tmp_path, **learning, **{"clients.*.share_decoder": True, "strategy.learning_rate": 30})
    assert "lost" in [site["verdict"] for site in found.values()]
    assert not ClientResult.load(tmp_path / "runs/seed-0/federated/state/a.json").kept_alone


@pytest.mark.parametrize("sign", [1, -1])
def test_a_site_uses_a_good_map_and_gives_none_to_one_that_misleads(trio, monkeypatch, tmp_path, sign):
    finish = Site.finish
    monkeypatch.setattr(Site, "finish", lambda site, final: finish(site, final | {WEIGHT: sign * final[WEIGHT]}))
    settings = {"topology": "hfl", "rounds": 8, "training.validate_every": 8}
    fedaim.run(trio, tmp_path, overrides=UNMASKED | settings)
    assert (ClientResult.load(tmp_path / "state/a.json").map_weight > 0) == (sign == 1)
