"""Files that earlier releases wrote. They must open in every later one, so never write them again."""

import json
import shutil
from pathlib import Path

import pytest

import fedaim

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("folder", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_a_stored_run_is_recognised_and_its_models_predict_as_they_did(folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "copy")
    clients = json.loads((folder / "run/metrics.json").read_text())["clients"]
    assert fedaim.run(folder / "federation.toml", folder / "run") == {name: c["test"] for name, c in clients.items()}

    image = folder / "captioner/images/scene_0009.png"
    (saved,) = json.loads((folder / "run/clients/captioner/predictions.json").read_text())
    assert fedaim.load_model(folder / "run/clients/captioner").caption(image) == saved["caption"]

    answerer, rows = fedaim.load_model(folder / "run/clients/answerer"), folder / "answerer/questions_test.csv"
    asked = [line.split(",")[:2] for line in rows.read_text().splitlines()[1:]]
    saved = json.loads((folder / "run/clients/answerer/predictions.json").read_text())
    answers = [answerer.ask(folder / "answerer/images" / name, question) for name, question in asked]
    assert answers == [row["answer"] for row in saved]
