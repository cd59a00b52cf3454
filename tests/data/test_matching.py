"""Which image a written name means."""

import os

import pytest

from fedaim import FedaimError
from fedaim.data.images.folder import ImageFolder
from fedaim.settings.file import load_federation
from tests.data.sites import all_samples, load_site, png, write_files


def located(tmp_path, files, *written, folder="images"):
    root = write_files(tmp_path / folder, dict.fromkeys(files, b""))
    return ImageFolder(root).locate_all((tmp_path / "a.csv", names) for names in written)[0]


@pytest.mark.parametrize(
    ("written", "file"),
    [
        ("val2014/x.jpg", "x.jpg"),
        ("a/x", "a/x.jpg"),
        ("D:\\scans\\a\\X.JPG", "a/x.jpg"),
        ("/kaggle/input/set/a/x.jpg", "a/x.jpg"),
        ("s3://bucket/a/x%20y.jpg?signature=1/2", "a/x y.jpg"),
        ("/data/upload/7/0a1b2c3d-x.jpg", "a/x.jpg"),
        ("/data/upload/7/0a1b2c3d-x.jpg", "0a1b2c3d-x.jpg"),
        ("/data/local-files/?d=set%2Fa/x%20y.jpg", "a/x y.jpg"),
        ("volume.nii.gz", "volume.nii.gz"),
    ],
)
def test_paths_as_tools_write_them(tmp_path, written, file):
    assert located(tmp_path, [file, "other.jpg"], [written]) == {written: file}


def test_a_path_that_contradicts_the_folder_matches_nothing(tmp_path):
    files = ["1.png", "2.png"]
    assert located(tmp_path, files, ["train/1.png"], ["test/2.png"], folder="train") == {"train/1.png": "1.png"}
    assert located(tmp_path, files, ["a/1.png", "b/1.png", "a/2.png"]) == {}
    assert located(tmp_path, files, ["1.png", "old/1.png"]) == {"1.png": "1.png"}
    assert located(tmp_path, [*files, "sub/3.png"], ["sub/1.png", "other/3.png"]) == {}
    assert located(tmp_path, files, ["/data/upload/1/aaaaaaaa-1.png", "/data/upload/1/bbbbbbbb-1.png"]) == {}


def test_folders_that_were_poured_into_one_still_match(tmp_path):
    found = located(tmp_path, ["1.png", "2.png"], ["train2014/1.png", "val2014/2.png"], ["1.png"])
    assert found == {"train2014/1.png": "1.png", "val2014/2.png": "2.png", "1.png": "1.png"}


def test_init_never_trains_on_a_file_in_a_test_folder(cli, tmp_path):
    rows = "image,caption\n" + "".join(f"{n}.png,A photo\n" for n in range(3))
    images = {f"{split}/{n}.png": png(n + 3 * (split == "test")) for n in range(3) for split in ("a", "test")}
    site = write_files(tmp_path / "site", {**images, "test/labels.csv": rows.replace("\n", "\ntest/", 3)})
    outcome = cli("init", site, "--out", tmp_path / "f.toml")
    client = load_federation(tmp_path / "f.toml").clients[0]
    assert (client.annotations, client.train, client.test) == ((), (), (site / "test/labels.csv",))
    assert "only files that call themselves test or validation" in outcome.err


@pytest.mark.parametrize("table", ["{}/labels.csv", "{}.csv"])
def test_init_on_a_folder_for_each_split_with_like_names(cli, tmp_path, table):
    rows = "image,caption\n" + "".join(f"{n}.png,A photo\n" for n in range(3))
    images = {f"{split}/{n}.png": png(n + 3 * (split == "test")) for n in range(3) for split in ("train", "test")}
    site = write_files(tmp_path / "site", {**images, table.format("test"): rows, table.format("train"): rows})
    assert cli("init", site, "--out", tmp_path / "f.toml").code == 0
    client = load_federation(tmp_path / "f.toml").clients[0]
    dataset = load_site(site, **client.model_dump(include={"images", "train", "test"}))
    assert dataset.images("test") == [f"test/{n}.png" for n in range(3)] and len(dataset.digests) == 6


def test_images_and_texts_without_a_partner_are_named(tmp_path):
    files = {f"{n}.{kind}": png(n) if kind == "png" else "A photo" for n in range(4) for kind in ("png", "txt")}
    write_files(tmp_path / "images", {**files, "4.png": png(4), "5.txt": "A photo", "6.svs": b""})
    assert [skip.item for skip in load_site(tmp_path).skipped] == ["images, 4.png", "5.txt", "6.svs"]
    (tmp_path / "a.csv").write_text("image,caption\n" + "".join(f"{n}.png,A photo\n" for n in range(4)))
    assert load_site(tmp_path, annotations="a.csv").unnamed == ["4.png"]


def test_a_file_name_that_is_not_utf8_gets_one_line(cli, tmp_path, finished_run):
    files = {f"{n}.{kind}": png(n) if kind == "png" else "A photo" for n in range(4) for kind in ("png", "txt")}
    try:
        folder = write_files(tmp_path / "images", {**files, os.fsdecode(b"caf\xe9.png"): png(9)})
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only UTF-8 names")
    line = "caf\\xe9.png has a name that is not UTF-8. Rename it"
    dataset = load_site(tmp_path)
    assert len(all_samples(dataset)) == 4 and [f"{skip.item} {skip.reason}" for skip in dataset.skipped] == [line]
    for outcome in (
        cli("caption", finished_run / "clients/site-a", folder, "--json"),
        cli("init", folder, "--out", tmp_path / "f.toml"),
    ):
        assert outcome.code == 0 and outcome.err.count("caf\\xe9.png: it has a name that is not UTF-8") == 1
    (tmp_path / "a.csv").write_text("image,caption\ncafé.png,A photo\n", encoding="utf-8")
    with pytest.raises(FedaimError, match=r"caf\\xe9\.png has a name that is not UTF-8"):
        load_site(tmp_path, annotations="a.csv")
