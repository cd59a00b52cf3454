import subprocess
import sys
from pathlib import Path

import pytest

from fedaim import FedaimError
from fedaim.settings.file import load_federation, parse_overrides

FILE = 'topology = "hfl"\n[[clients]]\nname = "a"\ntask = "captioning"\nimages = "photos"\ntrain = "a/train.json"\n'
SECOND = FILE.partition("\n")[2]


@pytest.fixture
def load(tmp_path):
    def load(text=FILE, *assignments):
        (tmp_path / "f.toml").write_bytes(text.encode())
        return load_federation(tmp_path / "f.toml", parse_overrides(assignments))

    return load


def test_paths_are_relative_to_the_file_however_it_was_saved(load, tmp_path):
    assert load().clients[0].train == (tmp_path / "a/train.json",)
    retyped = FILE.replace('"hfl"', '"HFL"').replace("task", "Task").replace('"a/train.json"', "'a\\train.json'")
    assert load("\ufeff" + retyped.replace("\n", "\r\n")) == load()


def test_a_name_may_be_in_any_script_and_either_normal_form(load):
    assert load(FILE, "clients.a.name=Zoe\u0308 अस्पताल").clients[0].name == "Zoë अस्पताल"


def test_overrides_and_presets(load):
    changed = load(FILE, "rounds=7", "model.preset=paper", "model.heads=4", "clients.a.shard=2/4", "strategy=fedadam")
    assert (changed.rounds, changed.clients[0].shard, changed.strategy.learning_rate) == (7, "2/4", 0.01)
    assert (changed.model.width, changed.model.heads, changed.model.ffn) == (512, 4, 2048)
    assert load(FILE, "clients.*.limit=5").clients[0].limit == 5
    assert load('strategy = "fedprox"\n' + FILE, "strategy.proximal=1").strategy.name == "fedprox"


@pytest.mark.parametrize(
    ("text", "assignments", "message"),
    [
        ("runds = 3\n" + FILE, [], "unknown key 'runds'. Did you mean 'rounds'"),
        (FILE + 'anotations = "x"', [], "clients.a: unknown key 'anotations'. Did you mean 'annotations'"),
        (FILE + "rounds = 3", [], "'rounds' belongs at the top of the file"),
        (FILE, ["model.widht=3"], "model: unknown key 'widht'. Did you mean 'width'"),
        (FILE.replace('images = "photos"\n', ""), [], "clients.a.images is missing"),
        (FILE.replace("[[clients]]", "[clients]"), [], r"\[\[clients\]\]"),
        (FILE, ["rounds=many"], "rounds: .*integer.*not 'many'"),
        (FILE, ["model.width=30"], "multiple of heads"),
        (FILE, ["model.encoder_order=X+"], "encoder_order: .*X"),
        (FILE, ["clients.a.decoder=butd"], "not a captioning decoder"),
        (FILE, ["clients.a.name=../b"], "cannot name a folder"),
        (FILE, ["clients.a.shard=5/4"], "not a part of a whole"),
        (FILE, ["clients.a.encoding=klingon"], "not a text encoding"),
        (FILE, ["clients.b.limit=1"], "no client is named 'b'"),
        (FILE, ["rounds"], "KEY=VALUE"),
        (FILE + SECOND.replace('"a"', '"A"'), [], "two clients are named 'a'"),
        (FILE + SECOND.replace('"a"', '"b"').replace("captioning", "vqa"), [], '"hfl" is for one task'),
        (FILE, ["topology=ftl"], "more than one task"),
        (FILE, ["privacy.secure_aggregation=true"], "only 1 can teach the concept map"),
        (FILE, ["privacy.noise=1"], "Set clip too"),
        (FILE + "limit = ", [], "not valid TOML"),
        ("a = " + "[" * 5000, [], "nested too deeply"),
    ],
)
def test_a_wrong_setting_is_named(load, text, assignments, message):
    with pytest.raises(FedaimError, match=message):
        load(text, *assignments)


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[1] / "examples").glob("*.toml")), ids=lambda p: p.name)
def test_the_examples_are_valid(path):
    assert len(load_federation(path).clients) == 2


def test_help_does_not_import_torch():
    ran = subprocess.run([sys.executable, "-X", "importtime", "-m", "fedaim", "--help"], capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in ran.stderr.splitlines()}
    assert "demo" in ran.stdout and "typer" in imported and not imported & {"torch", "flwr", "transformers"}
