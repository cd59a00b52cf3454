"""A site, asked by a server that crafts its requests."""

import math
import sys

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from hypothesis import example, given
from hypothesis import strategies as st

import fedaim
from fedaim import FedaimError
from fedaim.clients.privacy import clip_and_noise
from fedaim.clients.site import Site
from fedaim.data.demo import write_demo
from fedaim.data.federation import load_datasets
from fedaim.features.extraction import Features
from fedaim.federation.masks import MODULUS, expand_mask
from fedaim.federation.protocol import fingerprint
from fedaim.settings.file import load_federation
from fedaim.settings.schema import PrivacySettings
from fedaim.storage.run_folder import RunFolder
from fedaim.transport.client_app import build_client_app
from fedaim.transport.local_grid import LocalGrid
from fedaim.transport.masking import masking_mod
from tests.support import OPEN

CLIP = 0.01
EXTREMES = [math.nan, math.inf, -math.inf, 3e38, -1e30, 1e7, 1e6, -1e6, 1e4, 0.0]


@pytest.fixture(scope="module")
def ask(federation, tmp_path_factory):
    """Sends a new site the weights that `craft` makes of its own, and returns its reply."""
    settings = load_federation(federation, {**OPEN, "privacy.clip": CLIP, "clients.*.limit": 4})
    agreement, datasets = settings.agreement(), load_datasets(settings)
    member, features = agreement.clients[0], Features(agreement.features)

    def send(craft):
        site = Site(agreement, member, datasets[member.name], features, RunFolder(tmp_path_factory.mktemp("site")))
        weights = {name: p.detach().numpy().copy() for name, p in site.received.items()}
        craft(weights)
        grid = LocalGrid({member.name: build_client_app(site, lambda error: None)})
        arrays = {name: a if isinstance(a, Array) else Array(a) for name, a in weights.items()}
        config = ConfigRecord({"agreement": fingerprint(agreement), "round": 1, "completed": 0, "counted": 0})
        content = RecordDict({"arrays": ArrayRecord(arrays), "config": config})
        return grid.send_and_receive([Message(content, grid.nodes[member.name], "train")])[0]

    return send


def norm_of(reply):
    return math.sqrt(sum(np.square(a.numpy(), dtype="f8").sum() for a in reply.content["arrays"].values()))


def test_honest_weights_get_an_update_at_the_clip(ask):
    assert norm_of(ask(lambda weights: None)) == pytest.approx(CLIP)


@given(st.lists(st.tuples(st.integers(0, 999), st.sampled_from(EXTREMES), st.booleans()), min_size=1, max_size=3))
@example([(-1, math.nan, False)])
def test_whatever_the_values_nothing_over_the_clip_leaves(ask, changes):
    def craft(weights):
        for place, value, everywhere in changes:
            list(weights.values())[place % len(weights)].flat[: None if everywhere else 1] = value

    reply = ask(craft)
    assert reply.has_error() or norm_of(reply) <= CLIP * (1 + 1e-6)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda array: array.T.copy(),
        lambda array: array[:1],
        lambda array: array.astype("f8"),
        lambda array: array.astype("c8"),
        lambda array: array.astype("U3"),
        lambda array: np.full_like(array, np.nan),
        lambda array: Array("float32", array.shape, "numpy.ndarray", b"junk"),
    ],
)
def test_a_tensor_of_another_kind_is_refused_with_a_reason(ask, spoil):
    reply = ask(lambda weights: weights.update({"aimnet.ranks": spoil(weights["aimnet.ranks"])}))
    assert reply.error.reason.startswith("refuses")


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_update_that_cannot_be_clipped_is_not_sent(value):
    with pytest.raises(FedaimError, match="not sent"):
        clip_and_noise({"a": np.array([value], "f4"), "b": np.ones(9, "f4")}, PrivacySettings(clip=1))


@pytest.mark.parametrize("size", [32, 44])  # a site's own seed, and one that two sites have agreed on
def test_every_bit_of_a_seed_changes_its_mask(size):
    seed = int.from_bytes(np.random.default_rng(0).bytes(size))
    flips = [0, *(1 << bit for bit in range(8 * size)), 1 | 1 << 32]  # the last cancels in a 32-bit fold
    masks = np.stack([expand_mask((seed ^ flip).to_bytes(size), MODULUS, [(64,)])[0] for flip in flips])
    assert len(np.unique(masks)) > 0.999 * masks.size
    assert masks.min() >= 0 and masks.max() < MODULUS and masks.mean() == pytest.approx(MODULUS / 2, rel=0.02)


def test_no_party_of_a_secure_run_uses_flowers_short_seeds(monkeypatch, tmp_path):
    file = write_demo(tmp_path, dict.fromkeys("abc", "vqa"), scene_count=10)
    callers = set()

    class Watched(np.random.RandomState):
        def __init__(self, *arguments):
            callers.add(sys._getframe(1).f_globals["__name__"])
            super().__init__(*arguments)

    monkeypatch.setattr(np.random, "RandomState", Watched)
    fedaim.run(file, tmp_path / "run", overrides={**OPEN, "topology": "hfl", "privacy.secure_aggregation": True})
    assert callers and not [name for name in callers if name.startswith("flwr")]


SETUP = {
    Key.STAGE: Stage.SETUP,
    Key.SAMPLE_NUMBER: 6,
    Key.SHARE_NUMBER: 6,
    Key.THRESHOLD: 4,
    Key.CLIPPING_RANGE: 1.0,
    Key.TARGET_RANGE: 2**22,
    Key.MOD_RANGE: 2**32,
    Key.MAX_WEIGHT: 1.0,
}


@pytest.mark.parametrize(
    "config",
    [
        {**SETUP, Key.THRESHOLD: 3},
        {**SETUP, Key.THRESHOLD: 2, Key.SHARE_NUMBER: 3},
        {**SETUP, Key.MOD_RANGE: 2**62},
        {**SETUP, Key.TARGET_RANGE: 2**60},
        {Key.STAGE: Stage.COLLECT_MASKED_VECTORS, Key.SOURCE_LIST: [3, 3, 3]},
        {Key.STAGE: Stage.UNMASK, Key.ACTIVE_NODE_ID_LIST: [2, 3, 4], Key.DEAD_NODE_ID_LIST: [2]},
    ],
)
def test_a_site_refuses_a_secure_round_that_would_not_hide_it(config):
    def send(settings):
        LocalGrid({})
        message = Message(RecordDict({RECORD_KEY_CONFIGS: ConfigRecord(settings)}), 2, "train")
        return masking_mod(message, Context(1, 2, {}, RecordDict(), {}), None)

    assert send(SETUP).has_content()
    with pytest.raises(FedaimError, match="would not hide"):
        send(config)
