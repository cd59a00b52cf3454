"""Sites with a pretrained vision-language model, through the commands that a user runs."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedaim
from fedaim import FedaimError
from fedaim.data.demo import write_demo
from fedaim.training.trainer import Trainer
from tests.deployment.processes import deploy_pair
from tests.federation.test_what_leaves import MARKER, wire_bytes
from tests.models.tiny_vlm import FAST, PLAIN, settings_for, write_vlm
from tests.support import TINY, as_flags, plant_marker, scores_and_models, server_weights

SITES = {"a": "vqa", "b": "vqa", "c": "captioning", "classic": "captioning"}
QUICK = {key: value for key, value in TINY.items() if key != "training.validate_every"} | {"rounds": 2}


@pytest.fixture(scope="module", autouse=True)
def in_float32():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDAIM_PRECISION", "float32")
        yield


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return write_vlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("data"), SITES, scene_count=20)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("pair"), {"a": "vqa", "b": "vqa"}, scene_count=20)


@pytest.fixture(scope="module")
def settings(vlm):
    tuned = {key: value for site in "abc" for key, value in settings_for(vlm, site).items()}
    shared = {f"clients.{site}.share_decoder": True for site in "ab"}
    return {**QUICK, **tuned, **shared, "strategy.precision": "int8", "clients.c.tuning.learning_rate": 0.02}


@pytest.fixture(scope="module")
def alike(vlm):
    return {**QUICK, **settings_for(vlm), "topology": "hfl", "clients.*.share_decoder": True}


@pytest.fixture(scope="module")
def run(file, settings, in_float32, tmp_path_factory):
    fedaim.run(file, out := tmp_path_factory.mktemp("run"), overrides=settings)
    return out


def test_it_trains_one_aimnet_with_a_classic_site_and_stores_no_frozen_weight(run, vlm):
    groups = {name.split("/")[0] for name in server_weights(run)}
    assert groups == {"all", "concepts", "vqa", "vqa-vlm"}
    frozen = {array.tobytes() for array in load_file(vlm / "model.safetensors").values() if array.std()}
    stored = {array.tobytes() for path in run.rglob("*.safetensors") for array in load_file(path).values()}
    assert len(frozen) > 20 and not frozen & stored


def test_caption_ask_evaluate_and_audit(cli, file, run, tmp_path):
    image, question, _ = (file.parent / "a/questions_test.csv").read_text().splitlines()[1].split(",")
    saved = json.loads((run / "clients/a/predictions.json").read_text())
    assert fedaim.load_model(run / "clients/a").ask(file.parent / "a/images" / image, question) == saved[0]["answer"]
    top = cli("ask", run / "clients/a", file.parent / "a/images" / image, question, "--json").json["top"]
    assert 0 < sum(one["probability"] for one in top) <= 1
    written = cli("caption", run / "clients/c", file.parent / "c/images/scene_0018.png", "--json").json
    assert written[0]["caption"] == json.loads((run / "clients/c/predictions.json").read_text())[0]["caption"]
    data = "--images", file.parent / "a/images", "--test", file.parent / "a/questions_test.csv"
    assert "accuracy" in cli("evaluate", run / "clients/a", *data, "--out", tmp_path, "--json").json
    assert json.loads((tmp_path / "predictions.json").read_text()) == saved
    assert "adapter and the bridge" in cli("audit", run, "--json").out


def test_a_stopped_run_resumes_to_the_same_bits(file, run, settings, monkeypatch, tmp_path):
    run_round = Trainer.run_round
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "run_round", lambda self, n: 1 / 0 if (self.name, n) == ("b", 2) else run_round(self, n))
        fedaim.run(file, tmp_path, overrides=settings)
    fedaim.run(file, tmp_path, overrides=settings)
    assert scores_and_models(tmp_path) == scores_and_models(run)


@pytest.mark.faults
def test_a_killed_run_resumes_to_the_same_bits(file, settings, tmp_path):
    command = [sys.executable, "-m", "fedaim", "run", file, *as_flags({**settings, "rounds": 8}), "--out"]
    subprocess.run([*command, tmp_path / "whole"], check=True)
    for _ in range(2):
        with subprocess.Popen([*command, tmp_path / "killed"], stderr=subprocess.PIPE, text=True) as process:
            assert any(line.startswith("Round") for line in process.stderr)
            process.kill()
    subprocess.run([*command, tmp_path / "killed"], check=True)
    assert scores_and_models(tmp_path / "killed") == scores_and_models(tmp_path / "whole")


def test_it_goes_on_from_an_earlier_run(file, run, settings, tmp_path):
    fedaim.run(file, tmp_path, overrides={**settings, "rounds": 1}, start_from=run)
    then, now = (json.loads((out / "metrics.json").read_text())["clients"]["c"] for out in (run, tmp_path))
    assert now["rounds"][0]["loss"] < then["rounds"][0]["loss"] and "untrained" not in str(now["notes"])


@pytest.mark.faults
def test_two_processes_at_a_site_match_one(file, settings, tmp_path):
    """torchrun listens on every address, so it runs in a network of its own."""
    apart = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare and iproute2")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    exact = {**settings, "strategy.precision": "float32", "clients.c.tuning.learning_rate": 5e-4}
    exact |= {f"clients.{site}.tuning.batch_size": 5 for site in "abc"}
    command = [*torchrun, "-m", "fedaim", "run", file, *as_flags(exact), "--out", tmp_path / "two"]
    outcome = subprocess.run([*apart, *command], capture_output=True, text=True, timeout=300)
    assert outcome.returncode == 0 and outcome.stdout.count("Models:") == 1, outcome.stderr
    assert "had no work" not in outcome.stderr
    fedaim.run(file, tmp_path / "one", overrides=exact)
    for site in SITES:
        one, two = (load_file(tmp_path / f"{out}/clients/{site}/model.safetensors") for out in ("one", "two"))
        apart_by = np.concatenate([np.abs(one[name] - two[name]).ravel() for name in one])
        assert apart_by.mean() < 1e-6 and np.quantile(apart_by, 0.99) < 1e-5


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=() if k == "idefics3" else pytest.mark.slow) for k in FAST | PLAIN]
)
def test_a_federated_models_export_says_the_same_under_plain_transformers(cli, pair, alike, tmp_path, kind):
    alike = alike | settings_for(write_vlm(tmp_path / kind, kind))
    taught = {"clients.*.tuning.bridge": False, "clients.*.tuning.learning_rate": 0.03, "training.steps": 20}
    fedaim.run(pair, tmp_path / "run", overrides=alike | taught)
    first, last = json.loads((tmp_path / "run/metrics.json").read_text())["clients"]["a"]["rounds"]
    assert last["loss"] < first["loss"]
    out = tmp_path / "exported"
    assert cli("export", tmp_path / "run/clients/a", "--out", out).code == 0
    shutil.copy(pair.parent / "a/images/scene_0019.png", out / "image.png")
    code = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)[1]
    code = f"import sys; sys.modules.update(fedaim=None)\n{code}assert 'lora' not in str(model)"
    said = subprocess.check_output([sys.executable, "-c", code], cwd=out, text=True).strip()
    ours = [
        fedaim.load_model(folder).ask(out / "image.png", "What is shown?")
        for folder in (out, tmp_path / "run/clients/a")
    ]
    bare = said.removesuffix(".")
    assert said and ours == [bare if bare[1:2].isupper() else bare[:1].lower() + bare[1:]] * 2


def test_an_export_declares_the_missing_bridge_and_opens_without_the_model_it_came_from(cli, file, run, vlm, tmp_path):
    outcome = cli("export", run / "clients/c", "--out", tmp_path / "out")
    assert re.search(
        r"lacks aimNet's bridge.* CIDEr is [\d.]+ with the bridge and [\d.]+ without", outcome.err + outcome.out
    )
    assert "lacks aimNet" in (tmp_path / "out/README.md").read_text()
    assert str(vlm) not in (tmp_path / "out/fedaim/model.json").read_text()
    image = file.parent / "c/images/scene_0018.png"
    exported, own = (fedaim.load_model(folder).caption(image) for folder in (tmp_path / "out", run / "clients/c"))
    assert len(exported) > 20 and own.startswith(exported)  # its longest text is one that several images have


@pytest.mark.slow
def test_compare_has_the_model_as_downloaded_and_check_forecasts_it(cli, pair, alike, tmp_path):
    forecast = cli("data", "check", pair, *as_flags(alike | {"training.steps": 100_000}), "--json").json["estimate"]
    assert forecast["training_seconds"] > 0 and forecast["run_bytes"] > 0
    outcome = cli("compare", pair, *as_flags(alike), "--seeds", 1, "--jobs", 1, "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    scores = json.loads((tmp_path / "compare.json").read_text())["clients"]["a"]["by_seed"]
    assert list(scores) == ["downloaded", "baseline", "alone", "federated", "pooled"]
    weights = load_file(tmp_path / "runs/seed-0/downloaded/a/clients/a/model.safetensors")
    assert not any(array.any() for name, array in weights.items() if ".B." in name or name.startswith("bridge."))
    assert "As downloaded" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("task", ["vqa", "captioning"])
def test_no_sites_words_leave_or_shape_what_is_shared(alike, replies, tmp_path, task):
    file = write_demo(tmp_path / "data", {"marked": task, "plain": task}, scene_count=10)
    (tmp_path / "planted").mkdir()
    plant_marker(shutil.move(file.parent / "marked", tmp_path / "planted/marked").parent, MARKER)
    shutil.move(tmp_path / "planted/marked", file.parent)
    fedaim.run(file, tmp_path / "run", overrides={**alike, "rounds": 1})
    assert not any(MARKER.encode() in wire_bytes(reply) for _, reply in replies)
    marked, plain = (reply.content["arrays"] for _, reply in replies[:2])
    assert any("adapter.0.A" in name for name in marked) and wire_bytes(marked) == wire_bytes(plain)


@pytest.mark.slow
@pytest.mark.parametrize("privacy", [{"secure_aggregation": True}, {"clip": 0.1, "noise": 0.001}])
def test_adapters_are_shared_under_masks_or_noise(alike, tmp_path, privacy):
    file = write_demo(tmp_path, dict.fromkeys("abc", "vqa"), scene_count=10)
    settings = {**alike, "rounds": 1, "privacy.secure_aggregation": False}
    fedaim.run(file, tmp_path / "open", overrides=settings | {"privacy.clip": privacy.get("clip", 100)})
    fedaim.run(file, tmp_path / "hidden", overrides=settings | {f"privacy.{k}": v for k, v in privacy.items()})
    seen, hidden = (
        np.concatenate([a.ravel() for name, a in sorted(server_weights(tmp_path / out).items()) if ".B." in name])
        for out in ("open", "hidden")
    )
    assert not np.array_equal(seen, hidden) and np.corrcoef(seen, hidden)[0, 1] > 0.7


@pytest.mark.slow
def test_the_plain_path_is_forecast_and_trains_with_the_bridge(cli, pair, alike, tmp_path):
    settings = alike | settings_for(write_vlm(tmp_path / "vlm", "onevision")) | {"rounds": 1}
    outcome = cli("data", "check", pair, *as_flags(settings | {"training.steps": 100_000}), "--json")
    assert outcome.json["estimate"]["training_seconds"] > 0 and "takes the plain path" in outcome.err
    fedaim.run(pair, tmp_path / "run", overrides=settings | {"clients.*.tuning.gradient_checkpointing": True})
    assert load_file(tmp_path / "run/clients/a/model.safetensors")["bridge.tokens.weight"].any()


def test_adapters_of_different_models_are_never_averaged(pair, alike, tmp_path):
    other = write_vlm(tmp_path / "other", seed=1)
    with pytest.raises(FedaimError, match="Give both the same language_model"):
        fedaim.run(pair, tmp_path / "run", overrides={**alike, "clients.b.language_model": str(other)})


@pytest.mark.faults
def test_it_is_deployed(pair, alike, tmp_path):
    fedaim.run(pair, tmp_path / "here", overrides=alike)
    served = deploy_pair(pair, tmp_path, alike)
    there, here = server_weights(served), server_weights(tmp_path / "here")
    assert there.keys() == here.keys() and all(np.array_equal(there[name], here[name]) for name in here)
