"""The guarantee for each group: its bound, its noise and its account."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedaim
from fedaim.aimnet.concept_map import ConceptMap
from fedaim.aimnet.map_learning import CENTRE, EFFORT, USES, WEIGHT
from fedaim.aimnet.private_map import UNIT, bounded_terms, private_step
from fedaim.algorithms import summed_gradients
from fedaim.clients.privacy import group_epsilon, noise_of
from fedaim.clients.site import Site
from fedaim.data.samples import Sample
from fedaim.errors import FedaimError
from fedaim.features.batches import Batches
from fedaim.features.seen import Seen
from fedaim.launch import site_pool
from fedaim.models.listed_words import ListedWords
from fedaim.settings.file import load_agreement
from fedaim.transport.client_app import build_client_app
from tests.federation.clinics import BRIEF, deploy, rows_from, run, text_of, write_federation, write_site
from tests.support import as_flags

WORDS, WIDTH = ["red", "black", "dog"], 6
LISTED = ListedWords(WORDS, WIDTH)
EIGHT = {"privacy.epsilon": 8, "rounds": 2}
TEXTS = st.lists(st.sampled_from([*WORDS, "yes", "Smith", "what"]), min_size=1, max_size=4).map(" ".join)
SIZES = st.sampled_from([0, 1e-30, 1, 6e4, 1e30, np.inf, np.nan])
IMAGES = st.tuples(SIZES, st.lists(st.tuples(st.just("") | TEXTS, TEXTS), min_size=1, max_size=3))
GROUPS = st.tuples(st.lists(IMAGES, min_size=1, max_size=3), st.sampled_from([1, 1, 1, 70]))  # and how often each text


class Features:
    def __init__(self):
        self.of = {}

    def load(self, keys):
        return Seen.of([self.of[key] for key in keys])


def message_of(groups, concept_map):
    cache, samples = Features(), []
    for name, (images, repeats) in groups.items():
        for number, (size, texts) in enumerate(images):
            key = f"{name}-{number}"
            cache.of[key] = np.random.default_rng(list(key.encode())).normal(size=(2, WIDTH)).astype("f4") * np.float32(
                size
            )
            samples.append([Sample(0, key, (said,), asked, group=name) for asked, said in texts * repeats])
    terms = bounded_terms(concept_map, LISTED.examples(Batches(cache, list(cache.of), samples)))
    return np.concatenate([array.ravel() for array in terms.values()]).astype(float) / UNIT


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(st.lists(GROUPS, min_size=1, max_size=3), GROUPS, GROUPS, st.sampled_from([None, 0, 1, 1e6]))
def test_one_group_moves_a_message_by_no_more_than_the_bound(others, one, another, size):
    torch.manual_seed(0)
    concept_map = ConceptMap(WIDTH, len(WORDS), 2)
    if size is not None:  # otherwise it is the round of counts
        concept_map.uses.uniform_()
        concept_map.centre.normal_().mul_(size)
        concept_map.weight.normal_().mul_(size)
    rest = {f"p{number}": group for number, group in enumerate(others)}
    without, added, replaced = (message_of(more | rest, concept_map) for more in ({}, {"x": one}, {"x": another}))
    assert np.linalg.norm(added - without) <= 1.001 and np.linalg.norm(added - replaced) <= 2.001


def test_the_bound_is_reached():
    concept_map, group = ConceptMap(WIDTH, len(WORDS), 2), ([(1, [("what", "red")])], 1)
    assert np.linalg.norm(message_of({"x": group}, concept_map)) == pytest.approx(1, abs=1e-3)
    concept_map.uses.fill_(1)
    assert np.linalg.norm(message_of({"x": group}, concept_map)) == pytest.approx(1, abs=1e-3)


def test_only_words_that_stand_out_of_the_noise_get_a_column():
    weights = {f"concept_map.{name}": t.numpy() for name, t in ConceptMap(WIDTH, 500, 2).named_parameters()}
    mean, memory = {n: np.random.default_rng(0).normal(size=a.shape).astype("f4") for n, a in weights.items()}, {}
    assert not private_step(weights, mean, {})[USES].any()
    mean[USES][[3, 7]] += 20
    mean[EFFORT] += 50
    stepped = private_step(weights, mean, memory)
    # Of 500 words, one or so gets in by chance.
    assert stepped[USES].nonzero()[0].tolist() == [3, 7, 219] and stepped[CENTRE].any()
    assert private_step(stepped, mean, memory)[WEIGHT].any(0).nonzero()[0].tolist() == [0, 1, 2]


@pytest.fixture
def folder(tmp_path):
    for place, name in enumerate("abcde"):
        write_site(tmp_path, name, rows_from(10 * place))
    return tmp_path


@pytest.mark.parametrize(("target", "rounds"), [(8, 20), (1, 5)])
def test_the_accountant_agrees_with_opacus(folder, target, rounds):
    from opacus.accountants import PRVAccountant

    noise = noise_of(
        load_agreement(write_federation(folder, "a"), {"privacy.epsilon": target, "rounds": rounds})
    ).in_sum
    theirs = PRVAccountant()
    theirs.history = [(noise, 1.0, rounds)]
    assert group_epsilon(1e-5, [(noise, rounds)]) == pytest.approx(target, abs=1e-4)
    with np.errstate(all="ignore"):
        assert theirs.get_epsilon(1e-5) == pytest.approx(target, abs=0.02)


@pytest.mark.parametrize("gone", ["", "e", "de"])
def test_a_sum_has_enough_noise_when_a_site_drops_out_and_is_not_opened_if_more_do(folder, monkeypatch, gone):
    sums, train = [], Site.train

    def drop_out(site, *request):
        if site.member.name in gone:
            raise OSError
        return train(site, *request)

    monkeypatch.setattr(Site, "train", drop_out)
    monkeypatch.setattr(Site, "finish", lambda *_: 1 / 0)
    monkeypatch.setattr(site_pool, "build_client_app", lambda site, _: build_client_app(site, lambda error: None))
    monkeypatch.setattr(summed_gradients, "private_step", lambda weights, mean, _: sums.append(mean[WEIGHT]) or weights)
    settings = BRIEF | {"privacy.epsilon": 8}
    with pytest.raises(FedaimError) as stop:
        fedaim.run(file := write_federation(folder, "abcde"), folder / "run", overrides=settings)
    if len(gone) > 1:
        assert not sums and "needs 4 sites" in str(stop.value)
        return
    present, needed = 5 - len(gone), noise_of(load_agreement(file, settings)).in_sum
    found = sums[0].std() * present / UNIT  # in the round of counts, these numbers are all noise
    assert found == pytest.approx(needed * (present / 3) ** 0.5, rel=0.03)
    assert found * ((present - 1) / present) ** 0.5 > 0.97 * needed  # less a curious site's own share


def test_nothing_else_leaves_and_every_page_and_command_gives_the_figure(cli, folder, replies):
    settings = EIGHT | {"privacy.secure_aggregation": False, "model.average_stages": True}
    metrics = run(folder, "run", "abc", overrides=settings, share_decoder=True)
    assert {name.partition(".")[0] for _, reply in replies for name in reply.content["arrays"]} == {"concept_map"}
    sent = {name for _, reply in replies for name in reply.content["numbers"]}
    assert sent == {"feature_width", "grid", "concepts", "zero_shot", "backbone"}
    assert metrics["clients"]["a"]["epsilon"] == pytest.approx(8)
    assert "each image, and not each patient" in text_of(folder / "run/report.html")
    assert "a has spent epsilon = 8 " in cli("audit", folder / "run").out
    assert "does not cover this model" in cli("export", folder / "run/clients/a", "--out", folder / "export").err
    file, weak = folder / "federation.toml", as_flags(BRIEF | {"privacy.epsilon": 12})
    for command in (
        ("data", "check", file),
        ("provision", file, "--address", "fl.example.org", "--out", folder / "kits"),
    ):
        assert "Warning: In this run a site spends epsilon = 12 " in cli(*command, *weak).err
    assert "Remove clip and noise" in cli("data", "check", file, *weak, "--set", "privacy.clip=1").error


def test_deployed_the_budget_adds_up_over_runs_and_the_audit_gives_both_epsilons(cli, folder):
    deploy(folder, "first", dict.fromkeys("abc"), overrides=EIGHT)
    spent = deploy(folder, "second", dict.fromkeys("abc", "first"), "first/server", EIGHT)["a"]["epsilon"]
    noise = noise_of(load_agreement(folder / "federation.toml", EIGHT))
    assert spent == pytest.approx(group_epsilon(1e-5, [(noise.in_sum, 4)])) and 10 < spent < 16
    for party in ("a", "server"):
        found = cli("audit", folder / "second" / party, "--json").json["sites"]["a"]
        assert found["epsilon"] == pytest.approx(spent)
        assert found["own_message_epsilon"] == pytest.approx(group_epsilon(1e-5, [(noise.in_sum / 2**0.5, 4)]))
    assert "epsilon is above 10" in cli("audit", folder / "second/a").err
    assert "saw this site's own message unmasked" in text_of(folder / "second/a/audit.html")


def test_an_earlier_run_without_noise_leaves_no_epsilon(folder):
    run(folder, "first", "ab", overrides={})
    assert run(folder, "second", "ab", "first", EIGHT)["clients"]["a"]["epsilon"] is None


@pytest.mark.slow
def test_a_kill_at_any_write_never_sends_a_round_with_other_noise(folder, monkeypatch):
    file, settings = write_federation(folder, "ab"), BRIEF | EIGHT
    whole, rename, stops = folder / "whole", Path.replace, []

    def snapshot(draft, target):
        if whole in target.parents:
            stops.append(shutil.copytree(whole, folder / f"stop-{len(stops)}"))
        return rename(draft, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", snapshot)
        fedaim.run(file, whole, overrides=settings)
    assert len(stops) > 20
    for stop in stops:
        fedaim.run(file, stop, overrides=settings)
        for name in "ab":
            lines = map(json.loads, (stop / f"audit/{name}.jsonl").read_text().splitlines())
            sent = {(line["round"], line["tensors"][WEIGHT]["sha256"]) for line in lines if line["type"] == "train"}
            assert sorted(number for number, _ in sent) == [1, 2], stop
            assert json.loads((stop / "metrics.json").read_text())["clients"][name]["epsilon"] == pytest.approx(8)
