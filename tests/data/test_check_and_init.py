import json
import shutil

from fedaim.settings.file import load_federation
from tests.support import NO_DOWNLOAD, SHARED, as_flags, needs_real_data, write_images


def test_check_counts_everything_without_training(cli, federation):
    found = cli("data", "check", federation, "--json", "--set", "features.grid=7").json
    assert found["clients"]["site-a"]["splits"]["train"] == {"images": 24, "texts": 72}
    assert found["clients"]["site-c"]["splits"]["test"] == {"images": 3, "texts": 15}
    assert found["clients"]["site-c"]["words"]["shortest"] == 3
    assert "top" in found["clients"]["site-c"]["commonest_answers"]
    assert found["overlaps"] == [] and found["estimate"]["images_to_extract"] == 90


def test_names_and_answers_stay_text_in_the_terminal(cli, tmp_path):
    names = [f"{i}.jpg" for i in range(9)]
    write_images(tmp_path, names)
    rows = [{"image": name, "question": "Q?", "answer": "[red]\x1b[2J"} for name in [*names, "[/b]\x07.jpg"]]
    (tmp_path / "q.json").write_text(json.dumps(rows))
    assert cli("init", tmp_path, "--out", tmp_path / "f.toml").code == 0
    shown = cli("data", "check", tmp_path / "f.toml", "--set", "features.backbone=pixels")
    assert "[red]\\x1b[2J" in shown.out and "[/b]\\x07.jpg is not in the images folder" in shown.out
    assert "\x07" not in shown.out + shown.err and "\x1b[2J" not in shown.out


def test_init_finds_the_files_that_the_demo_names(cli, federation, tmp_path):
    folders = [federation.parent / name for name in ("site-a", "site-b", "site-c")]
    assert cli("init", *folders, "--out", tmp_path / "f.toml").code == 0
    written = load_federation(tmp_path / "f.toml")
    assert (written.topology, written.clients) == ("ftl", load_federation(federation).clients)
    assert "exists already" in cli("init", *folders, "--out", tmp_path / "f.toml").error


def test_init_makes_two_clients_of_a_folder_with_two_tasks(cli, federation, tmp_path):
    site = shutil.copytree(federation.parent / "site-a", tmp_path / 'our "photos"')
    shutil.copy(federation.parent / "site-c/questions_train.csv", site / "questions.csv")
    assert cli("init", site, "--out", tmp_path / "f.toml").code == 0
    written = load_federation(tmp_path / "f.toml")
    assert written.topology == "vfl" and written.clients[1].annotations == (site / "questions.csv",)


@needs_real_data
def test_init_on_flickr8k(cli, tmp_path):
    assert cli("init", SHARED / "data/flickr8k", "--out", tmp_path / "f.toml").code == 0
    (found,), expected = (
        load_federation(path).clients[:1] for path in (tmp_path / "f.toml", SHARED / "federations/ftl.toml")
    )
    assert found.model_dump(exclude={"name", "decoder"}) == expected[0].model_dump(exclude={"name", "decoder"})


def test_check_fails_for_a_backbone_or_a_decoder_that_cannot_load(cli, federation, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    flags = as_flags({**NO_DOWNLOAD, "features.backbone": str(tmp_path)})
    assert str(tmp_path) in cli("data", "check", federation, *flags).error
    assert "no_such" in cli("data", "check", federation, "--set", "clients.site-a.decoder=no_such:Decoder").error
