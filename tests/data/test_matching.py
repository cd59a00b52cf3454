"""Which image a written name means."""

import json
import os

import pytest

from fedaim import FedaimError
from fedaim.data.annotations.readers import Reader
from fedaim.data.images.folder import ImageFolder
from fedaim.settings.file import load_federation
from tests.data.sites import all_samples, load_site, number_of, png, write_files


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


@pytest.mark.parametrize(
    ("files", "written", "expected"),
    [
        (["COCO_train2014_000003.jpg", "COCO_val2014_000004.jpg"], "3", "COCO_train2014_000003.jpg"),
        (["cat_3.jpg", "dog_4.jpg"], "3", "cat_3.jpg"),
        (["img_1.png", "img_2.png", "logo_3.png"], "3", None),
        (["patient12_view3.png", "patient13_view1.png"], "3", None),
        (["patient12_1.png", "patient12_3.png", "patient13_2.png"], "3", None),
        (["cf752837aeda50b3.png"], "3", None),
        (["7.png", "8.png"], "007", None),
        (["aBc.png", "abc.png", "xYz.png"], "xyz.png", None),
        (["aBc.png", "abc.png"], "aBc", "aBc.png"),
        (["case/12/a.dcm", "img_12.png"], "12", "case/12"),
        (["cat.png", "cat/1.png"], "cat/", "cat"),
    ],
)
def test_a_loose_name_fits_the_right_file_or_none(tmp_path, files, written, expected):
    assert located(tmp_path, files, [written]).get(written) == expected


def test_a_name_that_fits_a_file_and_a_folder_is_refused(tmp_path):
    with pytest.raises(FedaimError, match=r"could be cat\.png or cat/"):
        located(tmp_path, ["cat.png", "cat/1.png"], ["cat"])


def test_a_path_to_another_file_beside_the_images_is_not_taken_for_its_namesake(tmp_path):
    write_files(tmp_path / "masks", {"1.png": png(1), "2.png": b""})
    assert located(tmp_path, ["1.png", "2.png"], ["masks/1.png", "masks/2.png"]) == {"masks/2.png": "2.png"}


def test_a_file_that_its_split_lacks_is_not_taken_from_another(tmp_path):
    files = {f"images/{split}/{n}.png": png(n + 9 * (split == "test")) for split in ("train", "test") for n in range(4)}
    del files["images/test/3.png"]
    rows = "image,caption\n" + "".join(f"{n}.png,A photo\n" for n in range(4))
    write_files(tmp_path, files | {"train.csv": rows, "test.csv": rows})
    dataset = load_site(tmp_path, train="train.csv", test="test.csv")
    assert dataset.images("test") == [f"test/{n}.png" for n in range(3)]
    assert [skip.item for skip in dataset.skipped] == ["test/3.png"]


def table(header, row, numbers=(1, 2, 3)):
    return header + "".join("\n" + row.format(n=n) for n in numbers)


FIVE = range(1, 6)
IDS, FLAT = table("image_id,caption", "{n},{n}", FIVE), {f"{n}.png": n for n in FIVE}
FROM_0 = [{"id": n - 1, "file_name": f"{n}.png"} for n in (1, 2, 3)]


@pytest.mark.parametrize(
    ("images", "tables", "kept"),
    [
        pytest.param({f"batch{1 + n % 2}/img_{n}.png": n for n in FIVE[1:]}, [IDS], [2, 3, 4, 5], id="batches"),
        pytest.param(
            {f"{at}2014/COCO_{at}2014_{n:012}.png": n for n, at in ((1, "train"), (2, "train"), (2014, "val"))},
            [table("image_id,caption", "{n},{n}", (1, 2, 2014))],
            [1, 2, 2014],
            id="the image 2014",
        ),
        pytest.param(
            {f"{n}/{k}.png": n for n in (1, 2, 4, 5) for k in range(1, 3 + (n == 5))},
            [IDS],
            [1, 2, 4, 5],
            id="a lost clip and another's third frame",
        ),
        pytest.param(
            {
                f"{n}/{k}.png": n
                for n, frames in ((1, (6, 7)), (2, (8, 9)), (4, (10, 11)), (5, (3, 12)))
                for k in frames
            },
            [IDS],
            [1, 2, 4, 5],
            id="frames that are numbered through",
        ),
        pytest.param(
            {f"{n}.png": n for n in FIVE[:4]} | {f"masks/{n}.png": 99 for n in FIVE},
            [table("image,caption", "{n}.png,{n}", FIVE)],
            [1, 2, 3, 4],
            id="a lost image and its mask",
        ),
        pytest.param(
            FLAT | {"image.png": 7},
            [table("image,caption", "{n},{n}") + table("", "https://example.org/image.png?id={n},{n}", (7, 8))],
            [1, 2, 3],
            id="addresses that differ in an id",
        ),
        pytest.param(
            {"a/1.png": 1, "a/2.png": 2, "b/1.png": 3},
            ["folder,file,caption\na,1.png,1\na,2.png,2\nb,1.png,3\nb,2.png,4"],
            [1, 2, 3],
            id="a column of folders",
        ),
        pytest.param(
            FLAT,
            [{"images": FROM_0, "annotations": [{"image_id": n - 1, "caption": str(n)} for n in (1, 2, 3, 5)]}],
            [1, 2, 3],
            id="an id that the list lacks",
        ),
        pytest.param(
            FLAT,
            [FROM_0, [{"image_id": n - 1, "caption": str(n)} for n in (1, 2, 3, 5)]],
            [1, 2, 3],
            id="an id that the other table lacks",
        ),
        pytest.param(
            FLAT,
            [
                {
                    "images": [{"uid": n, "file_name": f"{n}.png"} for n in FIVE],
                    "annotations": [{"uid": n, "caption": str(n)} for n in FIVE],
                }
            ],
            [1, 2, 3, 4, 5],
            id="a list of images without ids",
        ),
    ],
)
def test_a_text_is_on_its_own_image_or_is_counted(tmp_path, images, tables, kept):
    files = {f"table{n}": one if isinstance(one, str) else json.dumps(one) for n, one in enumerate(tables)}
    write_files(tmp_path, files | {f"images/{name}": png(n) for name, n in images.items()})
    dataset = load_site(tmp_path, annotations=list(files))
    found = sorted((number_of(dataset, sample), *sample.references) for sample in all_samples(dataset))
    assert found == [(n, str(n)) for n in kept]
    assert bool(dataset.skipped) == (kept[-1] != 2014 and len(kept) < 5)


def test_a_number_is_not_another_splits_frame(tmp_path):
    clips = {"train": (1, 2, 3), "test": (4, 5)}
    frames = {f"images/{at}/{n}/{k}.png": png(n) for at in clips for n in clips[at] for k in range(1, 3 + (n == 1))}
    write_files(tmp_path, frames | {f"{at}.csv": table("video,caption", "{n},{n}", clips[at]) for at in clips})
    dataset = load_site(tmp_path, train="train.csv", test="test.csv")
    assert sorted((s.image[-1], *s.references) for s in all_samples(dataset)) == [(str(n), str(n)) for n in FIVE]


def test_a_match_by_number_is_shown(tmp_path):
    write_files(tmp_path, {"a.csv": IDS} | {f"images/scan_{n}.png": png(n) for n in FIVE})
    assert "so 1 is scan_1.png" in load_site(tmp_path, annotations="a.csv").notes[0]


def test_one_id_for_two_images_is_refused(tmp_path):
    images = [*FROM_0, {"id": 2, "file_name": "4.png"}]
    document = {"images": images, "questions": [{"image_id": 2, "question": "Q?", "answer": "no"}]}
    with pytest.raises(FedaimError, match="image 4: has the id 2, and so has another image"):
        Reader("vqa").read([write_files(tmp_path, {"a.json": json.dumps(document)}) / "a.json"])


def test_a_master_gives_way_to_its_copy_unless_it_is_named(tmp_path):
    found = located(tmp_path, ["a.jp2", "a.jpg", "b.jp2"], ["a", "a.jp2", "b"])
    assert found == {"a": "a.jpg", "a.jp2": "a.jp2", "b": "b.jp2"}
