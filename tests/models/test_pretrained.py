"""Hub models from a cache, from a stand-in hub on loopback, and from a folder that was carried over."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

import fedaim
from fedaim import FedaimError
from fedaim.features import hub
from fedaim.features.backbones import open_backbone
from fedaim.features.model_folders import models_from
from fedaim.features.pretrained import Pretrained
from fedaim.launch.kept_backbone import with_kept_backbone
from fedaim.settings.file import load_agreement
from fedaim.settings.model import FeatureSettings
from fedaim.storage.checkpoints import Checkpoint, State
from fedaim.storage.run_folder import RunFolder
from tests.models.test_backbones import IMAGES, save_backbone
from tests.proxy import name_proxy, running_proxy
from tests.support import NO_DOWNLOAD, TINY, as_flags

NAME, OLD, NEW = "lab/eyes", "a" * 40, "b" * 40


@pytest.fixture(scope="module")
def revisions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("revisions")
    for seed, commit in enumerate((OLD, NEW)):
        save_backbone(folder / commit, "siglip", seed)
        for unwanted in ("pytorch_model.bin", "modeling_eyes.py"):
            (folder / commit / unwanted).write_text("never fetched")
    return folder


@pytest.fixture
def stand_in(revisions, tmp_path, monkeypatch):
    """A hub whose `main` is the newer revision, and an empty cache. Yields the paths that were asked for."""
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            if code := {"gated": "GatedRepo", "private": "RepoNotFound"}.get(self.path.split("/")[2]):
                return self.refuse(401, code)
            kind, revision, file = [*self.path.partition("?")[0].partition(f"{NAME}/")[2].split("/"), "", ""][:3]
            commit = NEW if revision == "main" else revision
            if kind == "tree":
                listed = (revisions / commit).iterdir()
                body = json.dumps([{"type": "file", "path": p.name, "size": 1, "oid": "0"} for p in listed]).encode()
            elif (revisions / commit / file).is_file():
                body = (revisions / commit / file).read_bytes()
            else:
                return self.refuse(404, "EntryNotFound")
            self.send_response(200)
            headers = {"Content-Length": len(body), "X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}
            for header, value in headers.items():
                self.send_header(header, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_GET = do_HEAD

        def refuse(self, status, code):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", 0)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        name_proxy(monkeypatch)
        point_at(monkeypatch, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("FEDAIM_CACHE", str(tmp_path / "cache"))
        monkeypatch.setitem(hub.PINNED, NAME, OLD)
        yield asked
        server.shutdown()
    huggingface_hub.close_session()


def point_at(monkeypatch, endpoint):
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    huggingface_hub.close_session()  # its client reads the proxy variables once


@pytest.fixture
def cut_off(stand_in, monkeypatch):
    """Call it to put this machine behind a proxy that refuses everything."""
    with running_proxy() as proxy:

        def cut():
            name_proxy(monkeypatch, HTTPS_PROXY=f"http://{proxy.address}")
            point_at(monkeypatch, constants.ENDPOINT.replace("http:", "https:"))
            return proxy

        yield cut


def features(name):
    backbone = open_backbone(FeatureSettings(backbone=str(name)))
    return np.concatenate([backbone.extract(IMAGES)[0], backbone.embed_words(["red"])])


def test_a_name_means_its_pinned_revision_wherever_main_is(stand_in, revisions):
    assert np.array_equal(features(NAME), features(revisions / OLD))
    assert np.array_equal(features(f"{NAME}@main"), features(revisions / NEW))
    assert Pretrained(NAME, "").pinned_name == f"{NAME}@{OLD}"
    assert not any(path.endswith((".bin", ".py")) for path in stand_in)


def test_only_what_was_trained_on_another_commit_keeps_it(stand_in, federation, tmp_path, monkeypatch, caplog):
    settings = {**TINY, **NO_DOWNLOAD, "rounds": 1, "features.backbone": NAME}
    with monkeypatch.context() as patch:
        patch.delitem(hub.PINNED, NAME)
        fedaim.run(federation, tmp_path / "run", overrides=settings)
    agreement = load_agreement(federation, settings)

    def in_run(name):
        return open_backbone(with_kept_backbone(agreement, RunFolder(tmp_path / name)).features).source.pinned_name

    Checkpoint(RunFolder(tmp_path / "of-0.1").checkpoint("site-a"), {"model": State()}).save()
    assert [in_run(name) for name in ("new", "run", "of-0.1")] == [f"{NAME}@{commit}" for commit in (OLD, NEW, NEW)]
    assert fedaim.load_model(tmp_path / "run/clients/site-a")._backbone.source.pinned_name == f"{NAME}@{NEW}"
    assert "was trained on" not in caplog.text


def test_a_carried_model_must_be_the_revision_that_is_named(stand_in, tmp_path, monkeypatch):
    Pretrained(f"{NAME}@main", "").copy_to(tmp_path / "models")
    monkeypatch.setenv("FEDAIM_MODELS", str(tmp_path / "models"))
    stand_in.clear()
    assert Pretrained(f"{NAME}@main", "").key == Pretrained(f"{NAME}@{NEW}", "").key
    with pytest.raises(FedaimError, match=f"does not say which commit v2 is.*{NAME}@{NEW}"):
        Pretrained(f"{NAME}@v2", "")
    with pytest.raises(FedaimError, match=f"lacks the commit {OLD}"):
        Pretrained(NAME, "")
    assert not stand_in


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("lab/gated", "is gated. Accept its terms at https://huggingface.co/lab/gated, and set HF_TOKEN"),
        ("lab/private", "is not on the hub, or is private.*HF_TOKEN"),
        (f"{NAME}@{'c' * 40}", f"has no config.json.*name it hf-hub:{NAME}"),
        (f"hf-hub:{NAME}", "has no open_clip_config.json"),
    ],
)
def test_the_hubs_refusals_are_explained(stand_in, name, words):
    with pytest.raises(FedaimError, match=words):
        features(name)


def test_a_tokenizer_comes_without_the_weights(stand_in):
    assert Pretrained(NAME, "").load("AutoTokenizer")("red")["input_ids"] != [0]
    assert not any("safetensors" in path for path in stand_in)


def test_behind_a_refusing_proxy_a_cached_model_loads_and_another_gives_one_error(cut_off):
    expected = features(NAME)
    proxy = cut_off()
    assert np.array_equal(features(NAME), expected) and proxy.asked == []
    with pytest.raises(FedaimError, match=r"features\.backbone: .* could not be loaded .* fetch-models"):
        features(f"{NAME}@{NEW}")
    assert proxy.asked


def test_a_carried_folder_gives_the_same_key_and_features_with_no_network_or_cache(cut_off, tmp_path, monkeypatch):
    expected, key = features(NAME), Pretrained(NAME, "").key
    proxy = cut_off()
    copy = open_backbone(FeatureSettings(backbone=NAME)).copy_to(tmp_path / "models")
    shutil.rmtree(tmp_path / "hub")
    proxy.asked.clear()
    with models_from(tmp_path / "models"):
        source = Pretrained(NAME, "")
    assert source.key == key and source.load_model()
    monkeypatch.setenv("FEDAIM_MODELS", str(tmp_path / "models"))
    assert np.array_equal(features(NAME), expected) and proxy.asked == []

    weights = (copy / "model.safetensors").read_bytes()
    (copy / "model.safetensors").write_bytes(weights[:-8] + b"\1" * 8)
    with pytest.raises(FedaimError, match=r"model\.safetensors: is missing or damaged"):
        features(NAME)


def test_one_command_prepares_what_a_site_with_no_internet_needs(cli, cut_off, federation, tmp_path, monkeypatch):
    kit = tmp_path / "kits/sites/site-a"
    flags = as_flags({"features.backbone": NAME, **NO_DOWNLOAD})
    assert cli("provision", federation, "--address", "127.0.0.1:1", "--out", tmp_path / "kits", *flags).code == 0
    assert "FEDAIM_MODELS" in cli("fetch-models", kit, "--out", tmp_path / "models").out
    assert "no pretrained model" in cli("fetch-models", federation, "--out", tmp_path / "none").out
    shutil.rmtree(tmp_path / "hub")
    proxy = cut_off()
    check = ("client", kit, "--data", federation.parent / "site-a/site.toml", "--out", tmp_path / "site", "--check")
    assert "Error: models: " in cli(*check).err
    monkeypatch.setenv("FEDAIM_MODELS", str(tmp_path / "models"))
    assert "Error: models: " not in cli(*check).err
    proxy.asked.clear()
    assert cli("run", federation, "--out", tmp_path / "run", *flags, *as_flags({**TINY, "rounds": 1})).code == 0
    assert proxy.asked == []


def test_published_torchvision_weights_are_carried_too(tmp_path, monkeypatch):
    import torch
    from torchvision import models

    settings = FeatureSettings(backbone="torchvision:mobilenet_v3_small")
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: pytest.fail("a download began"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    (cached := tmp_path / "torch/hub/checkpoints").mkdir(parents=True)
    name = models.MobileNet_V3_Small_Weights.DEFAULT.url.rpartition("/")[2]
    torch.save(weights := models.mobilenet_v3_small().state_dict(), cached / name)
    open_backbone(settings).copy_to(tmp_path / "models")
    shutil.rmtree(cached)
    with models_from(tmp_path / "models"):
        assert torch.equal(open_backbone(settings).model[0][0].weight.cpu(), weights["features.0.0.weight"])


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("tokenizer.json", lambda path: path.unlink(), "has no tokenizer"),
        ("model.safetensors", lambda path: path.unlink(), "has no safetensors weights"),
        ("model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-99]), "could not be loaded"),
        ("model.safetensors", lambda path: save_file(dict(list(load_file(path).items())[3:]), path), "no weights for"),
        ("config.json", lambda path: path.write_text("[1]"), "could not be loaded"),
    ],
)
def test_a_folder_that_is_not_whole_is_refused(revisions, tmp_path, file, change, words):
    change(shutil.copytree(revisions / OLD, tmp_path / "model") / file)
    with pytest.raises(FedaimError, match=words):
        features(tmp_path / "model")
