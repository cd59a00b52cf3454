"""Flower's own strategies and a user's, which know nothing of fedaim."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord
from flwr.serverapp.strategy import FedAvg

import fedaim
from fedaim.clients.site import Site
from fedaim.data.demo import write_demo
from fedaim.data.federation import load_datasets
from fedaim.features.extraction import Features
from fedaim.federation.parts import Parts
from fedaim.server.aggregation import Gathered
from fedaim.server.state import ServerState
from fedaim.settings.file import load_federation
from fedaim.settings.schema import Agreement
from fedaim.storage.run_folder import RunFolder
from fedaim.transport.client_app import build_client_app
from fedaim.transport.local_grid import LocalGrid
from fedaim.transport.strategies import combine_for
from tests.support import TINY, scores_and_models, server_weights

FLOWER, SETTINGS = "flwr.serverapp.strategy:", TINY | {"topology": "hfl", "rounds": 2}


class FollowTheBest(FedAvg):
    """Moves part of the way to the site with the lowest loss."""

    def __init__(self, step):
        super().__init__()
        self.step = step

    def configure_train(self, server_round, arrays, config, grid):
        self.before = arrays
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        best = min(replies, key=lambda reply: reply.content["metrics"]["train_loss"]).content
        moved = {
            name: Array((1 - self.step) * array.numpy() + self.step * best["arrays"][name].numpy())
            for name, array in self.before.items()
        }
        return ArrayRecord(moved), best["metrics"]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("data"), dict.fromkeys("abc", "vqa"), scene_count=10)


def combiner(name, **arguments):
    LocalGrid({})  # Flower stamps each message with its run
    clients = [{"name": site, "task": "vqa"} for site in "abcdefg"]
    agreement = Agreement(topology="hfl", strategy={"name": name, "arguments": arguments}, clients=clients)
    return combine_for(agreement, Parts(agreement).in_group("all"))


def drawn(seed):
    generator = np.random.default_rng(seed)
    updates = [{"w": generator.normal(size=(2, 3)).astype("f4"), "b": np.float32([n])} for n in range(7)]
    return Gathered(updates, [n / 28 for n in range(1, 8)], 28, list("abcdefg"), dict.fromkeys("abcdefg", 1.0))


def test_fedyogi_takes_the_step_of_its_paper():
    gathered, weights = drawn(0), {"w": np.ones((2, 3), "f4"), "b": np.ones(1, "f4")}
    mean = np.average([update["w"] for update in gathered.updates], axis=0, weights=gathered.shares)
    step = combiner(FLOWER + "FedYogi", eta=0.5)(1, weights, gathered, {})["w"]
    assert step == pytest.approx(0.5 * 0.1 * mean / (np.sqrt(0.01 * mean**2) + 1e-3), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, {}) for name in ("FedAvg", "FedAdam", "FedAdagrad", "FedYogi", "FedMedian", "Krum")),
        ("FedAvgM", {"server_momentum": 0.9}),
        pytest.param("Bulyan", {}, marks=pytest.mark.slow),  # these collect garbage for each reply
        pytest.param("QFedAvg", {"client_learning_rate": 0.1}, marks=pytest.mark.slow),
    ],
)
def test_a_strategy_that_is_restored_before_each_round_goes_on_alike(name, arguments, caplog, tmp_path):
    steady, memory = combiner(FLOWER + name, **arguments), {}
    state = ServerState(weights={"all": {"w": np.ones((2, 3), "f4"), "b": np.ones(1, "f4")}}, moments={"own": {}})
    for number in (1, 2, 3):
        weights = state.weights["all"]
        expected = steady(number, weights, drawn(number), memory)
        step = combiner(FLOWER + name, **arguments)(number, weights, drawn(number), state.moments["own"])
        assert all(np.array_equal(step[key], expected[key]) for key in weights) and step["w"].any()
        state.weights["all"] = {key: weights[key] + step[key] for key in weights}
        state.checkpoint(tmp_path / str(number)).save()
        state = ServerState.load(tmp_path / str(number))
    assert "cannot be saved" not in caplog.text


def test_fedyogi_runs_masked_and_resumes_to_the_same_bits(file, replies, tmp_path):
    yogi = SETTINGS | {"strategy.name": FLOWER + "FedYogi", "strategy.arguments.eta": 0.003}
    fedaim.run(file, tmp_path / "whole", overrides=yogi)
    assert not any(len(record) for _, reply in replies for record in reply.content.array_records.values())
    with pytest.raises(ZeroDivisionError):
        fedaim.run(file, tmp_path / "resumed", overrides=yogi, on_round=lambda number, _: 1 / 0)
    before = ServerState.load(tmp_path / "resumed/server")
    assert before.round == 1 and before.moments["all:strategy"]
    fedaim.run(file, tmp_path / "resumed", overrides=yogi)
    assert scores_and_models(tmp_path / "resumed") == scores_and_models(tmp_path / "whole")


def test_a_users_strategy_gets_each_update_and_the_run_says_so(file, replies, caplog, tmp_path):
    caplog.set_level("INFO", "fedaim")
    starts, losses = [], {}

    def note(number, sites):
        starts.append(ServerState.load(tmp_path / "server").weights["all"]["aimnet.ranks"])
        losses.update({site: numbers["loss"] for site, numbers in sites.items()})

    own = {"strategy": {"name": f"{__name__}:FollowTheBest", "arguments": {"step": 0.25}}}
    fedaim.run(file, tmp_path, overrides=SETTINGS | own, on_round=note)
    sent = {s: r.content["arrays"]["aimnet.ranks"] for s, r in replies if "aimnet.ranks" in r.content.get("arrays", {})}
    expected = starts[0] + 0.25 * sent[min(losses, key=losses.get)].numpy()
    assert server_weights(tmp_path)["all/aimnet.ranks"] == pytest.approx(expected, abs=1e-6)
    assert "sites: concept map. Not masked, as the strategy" in caplog.text


def test_a_site_never_imports_the_strategy(file, monkeypatch, tmp_path):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    federation = load_federation(file, SETTINGS | {"strategy.name": "planted:Strategy"})
    agreement, dataset = federation.agreement(), load_datasets(federation)["a"]
    site = Site(agreement, agreement.clients[0], dataset, Features(agreement.features), RunFolder(tmp_path / "site"))
    build_client_app(site, print)
    assert site.train(1, {name: p.detach().numpy().copy() for name, p in site.received.items()}).arrays
    with pytest.raises(SystemExit, match="imported"):
        combine_for(agreement, Parts(agreement).in_group("all"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strategy": "fedyogi"}, "is written like"),
        ({"strategy": "nowhere:Mine"}, "cannot be imported"),
        ({"strategy": "flwr.server.strategy:FedYogi"}, "older kind"),
        ({"strategy": FLOWER + "FedYogi", "strategy.arguments.rate": 1}, "unexpected keyword argument 'rate'"),
        ({"strategy": FLOWER + "FedAvg", "strategy.arguments.min_available_nodes": 4}, "above the 3 sites"),
        ({"strategy": FLOWER + "Krum", "privacy.secure_aggregation": True}, "may need each site's own update"),
        ({"strategy.arguments.eta": 1}, 'not for "fedavg"'),
    ],
)
def test_a_strategy_that_cannot_work_is_refused_before_anything_is_written(file, tmp_path, change, message):
    with pytest.raises(fedaim.FedaimError, match=message):
        fedaim.run(file, tmp_path / "run", overrides=SETTINGS | change)
    assert not (tmp_path / "run").exists()


def test_what_a_strategy_cannot_do_here_is_said(caplog):
    weights = {"w": np.ones((2, 3), "f4"), "b": np.ones(1, "f4")}
    with pytest.raises(fedaim.FedaimError, match=r"set strategy\.fraction"):
        combiner(FLOWER + "FedAvg", fraction_train=0.5)(1, weights, drawn(0), {})
    combiner(FLOWER + "FedProx", proximal_mu=1.0)(1, weights, drawn(0), {})
    assert "proximal-mu has no effect" in caplog.text
