"""A run either goes on to the same bits or stops with the cause."""

import json
import random
import shutil
from functools import partial

import numpy as np
import pytest
from flwr.app import Error, Message

import fedaim
from fedaim import FedaimError
from fedaim.clients.privacy import epsilon
from fedaim.data.demo import write_demo
from fedaim.federation import protocol
from fedaim.server.coordinator import Coordinator
from fedaim.settings.schema import PrivacySettings
from fedaim.training.trainer import Trainer
from tests.support import OPEN, scores_and_models, server_weights

SMALL = {**OPEN, "rounds": 4, "topology": "hfl", "training.steps": 1, "strategy.name": "fedavgm"}
NOISE = {"privacy.clip": 0.01, "privacy.noise": 1}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("data"), {"a": "vqa", "b": "vqa"}, scene_count=10)


def run_with_copies(file, folder, overrides):
    """Also returns a copy of the run folder as it was after each round."""
    one_round, copies = Coordinator._round, {}

    def and_copy(coordinator, number):
        one_round(coordinator, number)
        copies[number] = shutil.copytree(folder / "whole", folder / f"after-{number}")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Coordinator, "_round", and_copy)
        fedaim.run(file, folder / "whole", overrides=overrides)
    return folder / "whole", copies


@pytest.fixture(scope="module")
def plain(file, tmp_path_factory):
    return run_with_copies(file, tmp_path_factory.mktemp("plain"), SMALL)


@pytest.fixture(scope="module")
def noised(file, tmp_path_factory):
    return run_with_copies(file, tmp_path_factory.mktemp("noised"), SMALL | NOISE)


def damage(paths, how, older, rng):
    for path in paths:
        content = path.read_bytes()
        start = rng.randrange(len(content))
        if how == "delete" or (how == "roll back" and not older(path).exists()):
            path.unlink()
        elif how == "truncate":
            path.write_bytes(content[:start])
        elif how == "zero":
            path.write_bytes((content[:start] + bytes(4096) + content[start + 4096 :])[: len(content)])
        else:
            shutil.copy(older(path), path)


def damaged_copies(copies, how, folder):
    """Each file of the server and of one site in turn; a checkpoint with its spare; and all of one party's."""
    source, rng = copies[3], random.Random(how)
    files = [p.relative_to(source) for p in sorted(source.rglob("*")) if p.is_file() and not p.name.startswith(".")]
    files = [path for path in files if not path.name.startswith(("b.", "b+"))]
    both = [[path, path.with_suffix("")] for path in files if path.suffix == ".spare"]
    parties = [[p for p in files if p.parts[0] == "server"], [p for p in files if p.name.startswith(("a.", "a+"))]]
    assert len(both) == 2 and len(files) > 6
    for number, chosen in enumerate([*([path] for path in files), *both, *parties]):
        copy = shutil.copytree(source, folder / str(number))
        damage([copy / path for path in chosen], how, lambda path, copy=copy: copies[1] / path.relative_to(copy), rng)
        yield chosen, copy


DAMAGE = pytest.mark.parametrize("how", ["delete", "truncate", "zero", "roll back"])


@pytest.mark.slow
@DAMAGE
def test_whatever_file_is_damaged_a_run_ends_in_the_same_bits_or_stops(file, plain, how, tmp_path):
    whole, copies = plain
    for chosen, copy in damaged_copies(copies, how, tmp_path):
        is_one_copy = len(chosen) == 1 and ".safetensors" in chosen[0].name
        try:
            fedaim.run(file, copy, overrides=SMALL)
        except FedaimError as error:
            assert not is_one_copy and ("Restore" in str(error) or "restore" in str(error)), (chosen, error)
        else:
            assert scores_and_models(copy) == scores_and_models(whole), chosen
            assert all(np.array_equal(a, server_weights(whole)[name]) for name, a in server_weights(copy).items())


@pytest.mark.slow
@DAMAGE
def test_whatever_file_is_damaged_epsilon_is_never_understated(file, noised, how, tmp_path, monkeypatch):
    drawn, run_round = [], Trainer.run_round
    monkeypatch.setattr(Trainer, "run_round", lambda self, number: drawn.append(self.name) or run_round(self, number))
    for chosen, copy in damaged_copies(noised[1], how, tmp_path):
        drawn.clear()
        try:
            fedaim.run(file, copy, overrides=SMALL | NOISE)
        except FedaimError:
            assert not drawn, chosen
        else:
            stated = json.loads((copy / "metrics.json").read_text())["clients"]["a"]["epsilon"]
            assert stated >= epsilon(PrivacySettings(clip=0.01, noise=1), 3 + drawn.count("a")), chosen


def test_noise_is_not_drawn_again_when_the_server_and_a_site_are_both_rolled_back(file, noised, tmp_path):
    copy = shutil.copytree(noised[1][1], tmp_path / "run")
    shutil.copytree(noised[1][3] / "audit", copy / "audit", dirs_exist_ok=True)
    with pytest.raises(FedaimError, match="would understate epsilon"):
        fedaim.run(file, copy, overrides=SMALL | NOISE)


@pytest.mark.parametrize("name", ["model.safetensors", "model.json"])
@pytest.mark.parametrize("how", ["delete", "truncate", "zero"])
def test_a_damaged_model_does_not_load(plain, name, how, tmp_path):
    folder = shutil.copytree(plain[0] / "clients/a", tmp_path / "a")
    damage([folder / name], how, None, random.Random(0))
    with pytest.raises(FedaimError, match=r"model\.(json|safetensors)"):
        fedaim.load_model(folder)


def test_a_site_that_lost_its_result_makes_it_again(file, plain, tmp_path):
    copy = shutil.copytree(plain[0], tmp_path / "run")
    (copy / "state/a.json").unlink()
    (copy / "clients/a/predictions.json").unlink()
    fedaim.run(file, copy, overrides=SMALL)
    assert scores_and_models(copy) == scores_and_models(plain[0])


def test_a_backbone_that_has_changed_is_noticed(file, plain, tmp_path, monkeypatch):
    from fedaim.features import extraction

    def other_weights(settings, open_backbone=extraction.open_backbone):
        backbone = open_backbone(settings)
        backbone.key += "-other"
        return backbone

    monkeypatch.setattr(extraction, "open_backbone", other_weights)
    with pytest.raises(FedaimError, match="have changed since this run began"):
        fedaim.run(file, shutil.copytree(plain[1][2], tmp_path / "run"), overrides=SMALL)


def test_a_misconfigured_first_site_is_told_so_and_locks_no_one_out(federation, on_reply, caplog, tmp_path):
    def other_backbone(site, reply):
        if (site, reply.metadata.message_type) == ("site-a", protocol.HELLO):
            reply.content["numbers"]["backbone"] = 1

    on_reply(other_backbone)
    with pytest.raises(FedaimError, match="The server refuses this site: its backbone weights"):
        fedaim.run(federation, tmp_path, overrides=OPEN)
    assert "site-a has other backbone weights" in caplog.text and "site-b has other" not in caplog.text


def test_a_site_is_told_when_its_update_is_left_out(file, on_reply, caplog, tmp_path):
    def spoil(site, reply):
        if (site, reply.metadata.message_type) == ("b", protocol.TRAIN):
            reply.content["arrays"].pop("aimnet.ranks")

    on_reply(spoil)
    fedaim.run(file, tmp_path, overrides={**SMALL, "rounds": 1, "faults.quorum": 0.5})
    assert protocol.NOTICES[protocol.REPLY_UNUSABLE] in caplog.text


def test_a_stalled_secure_round_says_who_left_and_what_it_needs(on_reply, tmp_path):
    file, seen = write_demo(tmp_path, dict.fromkeys("abc", "vqa"), scene_count=10), []

    def drop_out(site, reply):
        seen.extend([site] * (reply.metadata.message_type == protocol.TRAIN))
        if seen.count(site) == 3 and site == "c":
            return Message(error=Error(protocol.FAILED), metadata=reply.metadata)

    on_reply(drop_out)
    with pytest.raises(FedaimError, match=r"Round 1 cannot go on: secure aggregation needs 3 sites.*; c failed"):
        fedaim.run(file, tmp_path / "run", overrides={**SMALL, "privacy.secure_aggregation": True})


def test_fedprox_holds_a_shared_decoder_back(file, replies, tmp_path):
    def decoder_moves(proximal):
        strategy = {"strategy.name": "fedprox", "strategy.proximal": proximal, "clients.*.share_decoder": True}
        fedaim.run(file, tmp_path / str(proximal), overrides={**SMALL, **strategy, "rounds": 1, "training.steps": 12})
        return np.abs(replies[-3][1].content["arrays"]["decoder.decoder.answer.weight"].numpy()).mean()

    assert decoder_moves(1000) < decoder_moves(0) / 3


def test_the_pooled_arm_stops_when_it_diverges(file, tmp_path, monkeypatch):
    from fedaim.data.federation import load_datasets
    from fedaim.launch.pooled import train_pooled
    from fedaim.models.on_aimnet import AimNetModel
    from fedaim.settings.file import load_federation
    from fedaim.storage.run_folder import RunFolder

    loss, federation = AimNetModel.loss, load_federation(file, SMALL)
    monkeypatch.setattr(AimNetModel, "loss", lambda *arguments: loss(*arguments) * float("nan"))
    with pytest.raises(FedaimError, match="diverged in round 1"):
        train_pooled(federation, load_datasets(federation), RunFolder(tmp_path))


def test_a_question_of_unknown_words_is_warned_of(file, plain, caplog):
    ask = partial(fedaim.load_model(plain[0] / "clients/a").ask, file.parent / "a/images/scene_0000.png")
    ask("what colour is it?")
    assert not caplog.text
    ask("wieviele Kreise?")
    assert "no word of the question" in caplog.text
