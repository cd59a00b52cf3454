import json

import numpy as np
import pytest
from flwr.app import Array
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import fedaim
from fedaim.aimnet.shared import InputShape, initial_encoder
from fedaim.algorithms.averaged_weights import outer_step
from fedaim.data.demo import write_demo
from fedaim.federation.compression import compress, decompress
from fedaim.federation.parts import Parts
from fedaim.server.aggregation import Gathered, shares, weighted_mean
from fedaim.settings.file import load_federation
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement, StrategySettings
from fedaim.transport.local_grid import LocalGrid
from fedaim.transport.strategies import combine_for
from tests.support import OPEN, server_weights

vectors = arrays(np.float32, 5, elements=st.floats(-10, 10, width=32))
sites = st.lists(st.tuples(vectors, st.integers(1, 10**6), st.sampled_from(["captioning", "vqa"])), min_size=1)


@given(sites, st.sampled_from(["task", "size"]))
def test_the_mean_is_numpys_with_each_task_or_image_counting_alike(sites, weighting):
    updates, sizes, tasks = map(np.array, zip(*sites, strict=True))
    members = [Member(name=f"s{i}", task=str(task)) for i, task in enumerate(tasks)]
    parts = shares(members, {m.name: size for m, size in zip(members, sizes, strict=True)}, weighting)
    groups = [tasks == task for task in set(tasks)] if weighting == "task" else [slice(None)]
    expected = np.mean([np.average(updates[group], axis=0, weights=sizes[group]) for group in groups], axis=0)
    mean = weighted_mean([{"w": update} for update in updates], parts, ["w"])["w"]
    assert mean.dtype == np.float32 and mean == pytest.approx(expected, abs=1e-4)


@given(st.lists(vectors, min_size=3, max_size=8), vectors, st.sampled_from(["median", "trimmed-mean"]))
def test_one_site_cannot_drag_a_robust_mean_outside_the_others(honest, wild, name):
    updates = [{"w": update} for update in [*honest, 100 * wild]]
    names = [f"s{i}" for i in range(len(updates))]
    agreement = Agreement(topology="hfl", strategy=name, clients=[{"name": site, "task": "vqa"} for site in names])
    LocalGrid({})  # Flower stamps each message with its run
    combine = combine_for(agreement, Parts(agreement).in_group("concepts"))
    mean = combine(1, {"w": wild}, Gathered(updates, [0] * len(honest) + [1], 1, names), {})["w"]
    assert (np.min(honest, axis=0) - 1e-4 <= mean).all() and (mean <= np.max(honest, axis=0) + 1e-4).all()


@pytest.mark.parametrize(
    ("name", "steps"), [("fedavg", [1, 1]), ("fedavgm", [1.5, 1.75]), ("fedadam", [0.5 / 10.1, 0.75 / 14.207])]
)
def test_the_servers_optimisers_on_a_steady_update(name, steps):
    moments, strategy = {}, StrategySettings(name=name)
    taken = [outer_step({"w": np.ones(1, "f4")}, moments, strategy)["w"] for _ in steps]
    assert [step.item() for step in taken] == pytest.approx(steps, rel=1e-3) and taken[1].dtype == np.float32


@given(vectors, vectors)
def test_eight_bits_are_within_half_a_step(first, second):
    update = {"b": first, "a": 1000 * second}
    for name, restored in decompress(compress(update, "int8")).items():
        assert np.abs(restored - update[name]).max() <= np.abs(update[name]).max() / 253.9 + 1e-30


def test_aimnet_is_averaged_over_everyone_and_each_mapping_over_its_task(federation, replies, tmp_path):
    overrides = {**OPEN, "rounds": 1, "clients.site-b.train_limit": 8}
    fedaim.run(federation, tmp_path, overrides=overrides)
    start = initial_encoder(load_federation(federation, overrides).model, InputShape(768, 6, 12, False), seed=0)
    for key, final in server_weights(tmp_path).items():
        group, name = key.split("/")
        if group == "concepts":  # the map is not averaged
            continue
        parts = {"all": (3 / 8, 1 / 8, 1 / 2), "captioning": (3 / 4, 1 / 4, 0)}[group]
        updates = (reply.content["arrays"] for _, reply in replies[3:6])
        expected = sum(part * update[name].numpy() for part, update in zip(parts, updates, strict=True) if part)
        assert ("mapping" in name) == (group != "all")
        np.testing.assert_allclose(final - start.get_parameter(name).detach().numpy(), expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedprox", "fedavgm", "fedadam", "median", "trimmed-mean"])
def test_each_strategy_trains_to_other_weights(federation, open_run, tmp_path, strategy):
    fedaim.run(federation, tmp_path, overrides={**OPEN, "strategy.name": strategy})
    ours, plain = (server_weights(run)["all/aimnet.ranks"] for run in (tmp_path, open_run))
    assert ours.dtype == np.float32 and 0 < np.abs(ours - plain).max() < 1


@pytest.mark.parametrize(("precision", "ratio"), [("float16", 2), ("int8", 3.9)])
def test_what_rounding_loses_is_sent_later(federation, open_run, replies, monkeypatch, tmp_path, precision, ratio):
    true = []
    monkeypatch.setattr("fedaim.clients.site.clip_and_noise", lambda update, _: true.append(update) or update)
    fedaim.run(federation, tmp_path, overrides={**OPEN, "rounds": 8, "strategy.precision": precision})
    sent = [{name: a.numpy() for name, a in reply.content["arrays"].items()} for _, reply in replies[3:-3:3]]
    name = "aimnet.visual.cell.weight"
    missing = sum(update[name] for update in true[::3]) - sum(decompress(update)[name] for update in sent)
    assert np.abs(missing).max() <= np.abs(decompress(sent[-1])[name]).max() / 250
    runs = (json.loads((run / "metrics.json").read_text())["clients"]["site-a"] for run in (open_run, tmp_path))
    full, small = (run["rounds"][0]["sent"] for run in runs)
    assert full / small >= ratio


def test_secure_aggregation_gives_the_plain_mean_and_shows_no_update(replies, tmp_path):
    sites = {f"{task}{i}": task for task in ("captioning", "vqa") for i in range(3)}
    file, overrides = write_demo(tmp_path, sites, scene_count=10), {**OPEN, "rounds": 1, "clients.vqa1.train_limit": 3}
    fedaim.run(file, tmp_path / "secure", overrides={**overrides, "privacy.secure_aggregation": True})
    assert not any(len(record) for _, reply in replies for record in reply.content.array_records.values())
    fedaim.run(file, tmp_path / "plain", overrides=overrides)
    secure = server_weights(tmp_path / "secure")
    for name, plain in server_weights(tmp_path / "plain").items():
        np.testing.assert_allclose(secure[name], plain, atol=1e-5)


def replace_tensor(array):
    return lambda content: content["arrays"].update({"aimnet.ranks": array})


@pytest.mark.parametrize(
    ("kind", "spoil", "complaint"),
    [
        ("train", lambda content: content["arrays"].pop("aimnet.ranks"), "sent other tensors"),
        ("train", replace_tensor(Array(np.zeros((16, 36), "f4"))), "sent aimnet.ranks with the wrong shape"),
        ("train", replace_tensor(Array(np.zeros((999, 36), "f4"))), "sent too many bytes"),
        ("train", replace_tensor(Array(np.full((36, 16), np.nan, "f4"))), "sent values that are not finite"),
        ("train", replace_tensor(Array(np.full((36, 16), 1e9, "f4"))), "sent values that are not finite, or absurd"),
        ("train", replace_tensor(Array("float32", (36, 16), "numpy.ndarray", b"junk")), "sent a tensor that cannot"),
        ("train", lambda content: content["numbers"].update(loss=np.inf), "sent numbers that are unknown or not"),
        ("query.hello", lambda content: content["numbers"].update(images=10**12), "claims 1,000,000,000,000"),
    ],
)
def test_a_bad_reply_is_refused_by_name_and_the_round_goes_on(
    federation, on_reply, caplog, tmp_path, kind, spoil, complaint
):
    spoilt = []

    def once(site, reply):
        if (site, reply.metadata.message_type) == ("site-b", kind) and not spoilt:
            spoilt.append(spoil(reply.content))

    on_reply(once)
    caplog.set_level("INFO", "fedaim")
    assert len(fedaim.run(federation, tmp_path, overrides=OPEN)) == 3
    assert f"site-b {complaint}" in caplog.text
    assert ["site-b" in line for line in caplog.messages if line.startswith("Round")] == [False, True, True]
    assert all(np.abs(array).max() < 10 for array in server_weights(tmp_path).values())


def test_in_one_process_a_round_without_a_quorum_is_an_error_and_not_a_wait(federation, tmp_path):
    with pytest.raises(fedaim.FedaimError, match="Round 1 cannot go on: it needs 2 sites and has 0, without site-a"):
        fedaim.run(federation, tmp_path, overrides={**OPEN, "privacy.clip": 1e4, "privacy.noise": 1})
