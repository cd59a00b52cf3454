"""The classes are those of docs/decoders.md."""

import re
import sys
from pathlib import Path

import pytest

from fedaim import FedaimError
from fedaim.launch.deploy.kits import open_kit
from fedaim.launch.deploy.site_file import load_site
from tests.support import TINY, as_flags

OWN = {"clients.site-a.decoder": "my_decoders:GruCaptioner", "clients.site-c.decoder": "my_decoders:MeanAnswerer"}


@pytest.fixture
def my_decoders(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/decoders.md").read_text()
    (tmp_path / "my_decoders.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("my_decoders", None)


def test_own_decoders_train_and_a_model_folder_cannot_import_them(cli, federation, my_decoders, tmp_path):
    assert cli("run", federation, "--out", tmp_path / "run", *as_flags({**TINY, **OWN})).code == 0
    del sys.modules["my_decoders"]
    command = "caption", tmp_path / "run/clients/site-a", federation.parent / "site-a/images/scene_0029.png"
    assert "--decoder" in cli(*command).error and "my_decoders" not in sys.modules
    (row,) = cli(*command, "--decoder", "my_decoders:GruCaptioner", "--json").json
    assert f'"{row["caption"]}"' in (tmp_path / "run/clients/site-a/predictions.json").read_text()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nowhere:Decoder", "PYTHONPATH"),
        ("os:getcwd", "not a subclass"),
        ("my_decoders:MeanAnswerer", "no method `prepare`"),
        ("my decoders:Gru", "does not name a class"),
    ],
)
def test_a_wrong_class_is_named_before_anything_is_written(cli, federation, my_decoders, tmp_path, name, message):
    assert message in cli("run", federation, "--out", tmp_path / "run", "--set", f"clients.site-a.decoder={name}").error
    assert not (tmp_path / "run").exists()


def test_only_a_sites_own_file_can_name_code(cli, federation, tmp_path):
    flags = "--out", tmp_path / "kits", "--address", "127.0.0.1:9443", *as_flags(OWN)
    assert cli("provision", federation, *flags).code == 0
    kits = {name: open_kit(tmp_path / "kits/sites" / name, for_server=False) for name in ("site-a", "site-b")}
    (tmp_path / "site.toml").write_text('images = "images"\n')
    with pytest.raises(FedaimError, match="only this file can have code imported"):
        load_site(kits["site-a"], tmp_path / "site.toml")
    (tmp_path / "site.toml").write_text('images = "images"\ndecoder = "mine:Decoder"\n')
    for kit in kits.values():
        site = load_site(kit, tmp_path / "site.toml")
        assert site.member.decoder == "mine:Decoder" and site.agreement == kit.agreement
