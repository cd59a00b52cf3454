"""Helpers that several test folders use."""

import json
import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest
from PIL import Image
from safetensors.numpy import load_file

from fedaim.cli.main import main

SHARED = Path(__file__).parents[2] / "shared"
STORED = Path(__file__).with_name("stored")
needs_real_data = pytest.mark.skipif(not (SHARED / "data").is_dir(), reason="../shared/data is absent")
# A federation small enough to train in a second or two.
TINY = {
    "rounds": 3,
    "meteor": False,
    "model.width": 16,
    "model.ffn": 16,
    "model.dropout": 0.1,
    "training.steps": 2,
    "training.batch_size": 4,
    "training.validate_every": 2,
}
# The same, with aimNet's stages averaged too, and with updates that a test can read.
OPEN = TINY | {"model.average_stages": True, "privacy.secure_aggregation": False}
# Beside any backbone but "pixels", the default text encoder is a download.
NO_DOWNLOAD = {"features.text_encoder": "spelling"}


def as_flags(overrides):
    return [flag for key, value in overrides.items() for flag in ("--set", f"{key}={json.dumps(value)}")]


def write_images(folder, names):
    """Each in a colour of its own, so that no two have the same content."""
    for i, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (i * 53 % 256, i * 97 % 256, i * 29 % 251)).save(folder / name, "PNG")
    return folder


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The one error of a command that failed cleanly."""
        assert self.code == 1 and self.err.count("Error: ") == 1, self.err
        return self.err.partition("Error: ")[2]


def run_cli(capsys, *arguments):
    log = logging.getLogger("fedaim")
    capsys.readouterr()
    with patch.object(sys, "argv", ["fedaim", *map(str, arguments)]), pytest.raises(SystemExit) as stop:
        try:
            main()
        finally:
            log.handlers, log.propagate = [], True
    return Outcome(stop.value.code or 0, *capsys.readouterr())


def server_weights(run):
    return load_file(run / "server/aimnet.safetensors")


def scores_and_models(run):
    files = [run / "metrics.json", *sorted(run.glob("clients/*/*"))]
    return {path.relative_to(run): path.read_bytes() for path in files}


def contents_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plant_marker(folder, marker):
    """Put it into every caption, question, answer and file name of the demo's sites, and into a broken file."""
    for image in list(folder.glob("*/images/*.png")):
        image.rename(image.with_name(f"{marker}_{image.name}"))
        if image.name == "scene_0000.png":
            image.with_name(f"{marker}_{image.name}").write_bytes(marker.encode())
    for path in [*folder.glob("*/captions_*.json"), *folder.glob("*/questions_*.csv")]:
        text = path.read_text().replace("scene_", f"{marker}_scene_").replace('"caption": "', f'"caption": "{marker} ')
        path.write_text(text.replace("?,", f" {marker}?,{marker} "))


def assert_goes_on_from_released(clients, run, release="a137ab0"):
    """It keeps the rounds that it had, trains the rest, and says that it lacks parts that it began with."""
    expected = json.loads((STORED / release / "expected.json").read_text())[run]
    assert clients.keys() == expected.keys()
    for name, then in expected.items():
        losses = [record["loss"] for record in clients[name]["rounds"]]
        assert losses[0] == pytest.approx(then["losses"][0], rel=2e-3)
        assert losses == pytest.approx(then["losses"], rel=0.15)
        assert clients[name]["test"].keys() >= then["test"].keys()
        says_so = any("went on from its weights" in note for note in clients[name]["notes"])
        assert says_so == (run != "finished")
