import hashlib
import json
import shutil

import numpy as np
import pytest
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects
from safetensors.numpy import load_file

import fedaim
from fedaim import FedaimError
from fedaim.clients.privacy import clip_and_noise, epsilon
from fedaim.clients.site import Site
from fedaim.data.demo import write_demo
from fedaim.launch import site_pool
from fedaim.settings.catalog import find
from fedaim.settings.schema import PrivacySettings
from fedaim.transport.client_app import build_client_app
from tests.support import OPEN, plant_marker, server_weights

MARKER = "zqxjmarker"
NUMBERS = {"feature_width", "grid", "concepts", "zero_shot", "backbone", "images", "loss", "val", "best_round"}
NUMBERS |= {"BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "ROUGE-L", "CIDEr", "accuracy", "yes/no", "number", "other"}
NUMBERS |= {"overlaps_checked"}


def wire_bytes(message):
    return b"".join(part.deflate() for part in get_all_nested_objects(message).values())


@pytest.fixture
def copied(federation, tmp_path):
    return shutil.copytree(federation.parent, tmp_path / "data") / federation.name


def test_every_message_holds_only_shared_weights_and_numbers(copied, replies, tmp_path):
    plant_marker(copied.parent, MARKER)
    fedaim.run(copied, tmp_path / "run", overrides=OPEN)

    assert len(replies) == 3 * (1 + OPEN["rounds"] + 1)
    shared = {name.partition("/")[2]: array.shape for name, array in server_weights(tmp_path / "run").items()}
    assert {name.split(".")[0] for name in shared} == {"aimnet", "detector", "concept_map"}
    for site, reply in replies:
        # No other site does site-c's task, so it keeps its mapping.
        home = ("aimnet.mapping.",) if site == "site-c" else ()
        trained = {name: shape for name, shape in shared.items() if not name.startswith(home)}
        assert set(reply.content) == {"arrays", "numbers"} and not reply.content.config_records
        tensors = {name: array.shape for name, array in reply.content["arrays"].items()}
        assert tensors == (trained if reply.metadata.message_type == "train" else {})
        assert all(name in NUMBERS and type(value) in (int, float) for name, value in reply.content["numbers"].items())
        assert MARKER.encode() not in wire_bytes(reply)
    for site in ("site-a", "site-c"):
        assert MARKER in (tmp_path / f"run/clients/{site}/model.json").read_text()
        logged = [json.loads(line) for line in (tmp_path / f"run/audit/{site}.jsonl").read_text().splitlines()]
        assert [{name: t["sha256"] for name, t in entry["tensors"].items()} for entry in logged] == [
            {name: hashlib.sha256(array.data).hexdigest() for name, array in reply.content["arrays"].items()}
            for sender, reply in replies
            if sender == site
        ]


@pytest.mark.parametrize("site", ["site-a", "site-b", "site-c"])
def test_the_servers_aimnet_changes_with_each_clients_data(copied, open_run, tmp_path, site):
    (path,) = (copied.parent / site).glob("*_train.*")
    path.write_text(path.read_text().replace("red", "@").replace("blue", "red").replace("@", "blue"))
    fedaim.run(copied, tmp_path / "run", overrides=OPEN)
    before, after = server_weights(open_run), server_weights(tmp_path / "run")
    for name in ("all/aimnet.aligning.visual.ffn.3.weight", "all/aimnet.integrating.textual.ffn.3.weight"):
        assert not np.array_equal(before[name], after[name])
    assert not np.array_equal(*(weights["captioning/aimnet.mapping.0.weight"] for weights in (before, after)))


@pytest.mark.parametrize(
    "smuggle",
    [
        lambda reply: reply.arrays.update({"embedding.weight": np.zeros(3, "f4")}),
        lambda reply: reply.arrays.update({"aimnet.ranks": np.zeros(3, "f4")}),
        lambda reply: reply.numbers.update(vocabulary_size=5),
        lambda reply: reply.numbers.update(loss="a caption"),
    ],
)
def test_the_filter_stops_anything_else(federation, replies, monkeypatch, tmp_path, smuggle):
    train = Site.train
    monkeypatch.setattr(Site, "train", lambda *arguments: smuggle(reply := train(*arguments)) or reply)
    with pytest.raises(FedaimError, match="outgoing filter stopped"):
        fedaim.run(federation, tmp_path, overrides=OPEN)
    assert [reply.metadata.message_type for _, reply in replies] == ["query.hello"] * 3


def test_an_exception_leaves_as_a_code_without_its_text(federation, replies, monkeypatch, tmp_path):
    def fail(site, final_average):
        raise OSError(f"/data/{MARKER}.jpg")

    failures = []
    monkeypatch.setattr(Site, "finish", fail)
    monkeypatch.setattr(site_pool, "build_client_app", lambda site, _: build_client_app(site, failures.append))
    with pytest.raises(FedaimError):
        fedaim.run(federation, tmp_path, overrides=OPEN)
    assert len(failures) == 3 and replies[-1][1].has_error() and MARKER.encode() not in wire_bytes(replies[-1][1])


@pytest.mark.parametrize("decoder", ["subword", "matching", "spatial", "butd"])
def test_decoders_are_averaged_only_by_consent_and_no_sites_words_shape_them(replies, tmp_path, decoder):
    (task,) = find(decoder).tasks
    file = write_demo(tmp_path / "data", dict.fromkeys(("marked", "plain", "apart"), task), scene_count=20)
    (tmp_path / "planted").mkdir()
    shutil.move(file.parent / "marked", tmp_path / "planted")
    plant_marker(tmp_path / "planted", MARKER)
    shutil.move(tmp_path / "planted/marked", file.parent)
    consent = {f"clients.{site}.share_decoder": True for site in ("marked", "plain")}
    settings = {**OPEN, **consent, "rounds": 1, "topology": "hfl", "clients.*.decoder": decoder}
    fedaim.run(file, tmp_path / "run", overrides=settings)

    senders = {site for site, reply in replies if any(name.startswith("decoder.") for name in reply.content["arrays"])}
    assert senders == {"marked", "plain"}
    assert MARKER in (tmp_path / "run/clients/marked/model.json").read_text()  # it was learned, at home
    assert not any(MARKER.encode() in wire_bytes(reply) for _, reply in replies)
    starts, updates = (dict(replies[first : first + 3]) for first in (0, 3))
    assert starts["marked"].content["arrays"]
    assert wire_bytes(starts["marked"].content["arrays"]) == wire_bytes(starts["plain"].content["arrays"])
    marked, plain = ({n: a.shape for n, a in updates[site].content["arrays"].items()} for site in ("marked", "plain"))
    assert marked == plain
    has_rows_for_words = any(name.startswith(("decoder.embedding", "decoder.word_bias")) for name in marked)
    assert has_rows_for_words == (decoder in ("spatial", "butd"))  # for public words only


@pytest.mark.parametrize(
    ("changes", "parts"),
    [({"model.average_stages": None}, {"concept_map"}), ({"model.concept_map": False}, {"aimnet", "detector"})],
)
def test_only_the_map_leaves_by_default_and_it_can_be_kept_out(federation, replies, tmp_path, changes, parts):
    settings = {key: value for key, value in {**OPEN, "rounds": 1, **changes}.items() if value is not None}
    fedaim.run(federation, tmp_path, overrides=settings)
    assert {name.split(".")[0] for _, reply in replies for name in reply.content["arrays"]} == parts


def test_clipping_and_noise_have_the_stated_size():
    update = {"a": np.full(90_000, 0.01, "f4"), "b": np.full(160_000, 0.01, "f4")}  # norm 5
    assert clip_and_noise(update, PrivacySettings(clip=1))["b"] == pytest.approx(0.002)
    assert clip_and_noise(update, PrivacySettings(clip=9))["b"] == pytest.approx(0.01)
    first, second = (clip_and_noise(update, PrivacySettings(clip=2, noise=0.5))["b"] for _ in range(2))
    assert first.std() == pytest.approx(1, rel=0.02) and not np.array_equal(first, second)


def test_epsilon_lies_between_the_exact_value_and_the_textbook_bound():
    # 25 rounds at noise 10 are one Gaussian mechanism with sigma = sensitivity, whose exact epsilon is 4.377.
    assert 4.377 < epsilon(PrivacySettings(clip=1, noise=10), rounds=25) < 0.5 + np.sqrt(2 * np.log(1e5))


def test_a_site_that_adds_noise_sends_no_count_or_score(federation, replies, tmp_path):
    fedaim.run(federation, tmp_path, overrides={**OPEN, "privacy.clip": 0.001, "privacy.noise": 10})
    sent = {name for _, reply in replies for name in reply.content["numbers"]}
    assert sent == {"feature_width", "grid", "concepts", "zero_shot", "backbone"}
    update = replies[3][1].content["arrays"]["aimnet.visual.cell.weight"].numpy()
    assert update.std() == pytest.approx(0.01, rel=0.05)
    assert "epsilon = " in (tmp_path / "report.html").read_text()
    assert load_file(tmp_path / "clients/site-a/model.safetensors")
