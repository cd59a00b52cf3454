import shutil

import pytest

from fedaim import FedaimError
from fedaim.data.dataset import load_dataset
from fedaim.data.images.folder import ImageFolder
from fedaim.data.overlap import find_overlaps
from fedaim.data.samples import Skipped
from fedaim.settings.base import SPLITS
from fedaim.settings.data import DataSettings
from fedaim.settings.file import check_settings, load_federation
from tests.support import SHARED, needs_real_data, write_images

NAMES = [f"{i}.jpg" for i in range(60)]


@pytest.fixture
def load(tmp_path):
    write_images(tmp_path / "images", NAMES)

    def load(names=NAMES, **settings):
        (tmp_path / "all.csv").write_text("image,caption\n" + "".join(f"{name},A photo\n" for name in names))
        given = {"task": "captioning", "images": "images", "annotations": "all.csv", **settings}
        return load_dataset(check_settings(DataSettings, given, "test", tmp_path))

    return load


def test_hashed_splits_are_disjoint_and_sites_agree_on_them(load):
    whole, part = load(), load([f"images\\{name.upper()}" for name in NAMES[:10:-1]])
    assert sorted(name for split in SPLITS for name in whole.images(split)) == sorted(NAMES)
    assert all(set(part.images(split)) <= set(whole.images(split)) for split in SPLITS)
    assert 40 <= len(whole.images("train")) <= 54


def test_name_lists_set_the_splits_and_their_order(load, tmp_path):
    (tmp_path / "train.txt").write_bytes(b"\xef\xbb\xbfTraining images\r\n\r\n5.jpg\r\n3.JPG\r\n4\r\n")
    (tmp_path / "test.txt").write_text("image\n9.jpg\n")
    dataset = load(train="train.txt", test="test.txt")
    assert (dataset.images("train"), dataset.images("test")) == (["5.jpg", "3.jpg", "4.jpg"], ["9.jpg"])
    assert set(dataset.images("val")) == set(load().images("val")) - {"3.jpg", "4.jpg", "5.jpg", "9.jpg"}


def test_the_split_field_is_used_and_a_missing_split_is_taken_from_training(load, tmp_path):
    rows = "".join(f"{name},A photo,{'Test' if i < 2 else 'TRAIN'}\n" for i, name in enumerate(NAMES))
    (tmp_path / "marked.csv").write_text("image,caption,split\n" + rows)
    dataset = load(annotations="marked.csv")
    assert dataset.images("test") == NAMES[:2]
    assert dataset.images("val") and sorted(dataset.images("train") + dataset.images("val")) == sorted(NAMES[2:])


def test_three_images_are_enough(load):
    assert [len(load(NAMES[:3]).images(split)) for split in SPLITS] == [1, 1, 1]


def test_limit_comes_first_and_shards_are_disjoint(load):
    shards = [load(limit=10, shard=f"{part}/3").images("train") for part in (1, 2, 3)]
    assert sorted(name for shard in shards for name in shard) == sorted(load().images("train")[:10])
    cut = load(train_limit=2)
    assert len(cut.images("train")) == 2 and cut.images("test") == load().images("test")


def test_missing_and_broken_images_are_skipped_and_named(load, tmp_path):
    (tmp_path / "images/7.jpg").write_bytes(b"not a picture")
    dataset = load([*NAMES, "8.jpg.1"])
    assert {skip.item for skip in dataset.skipped} == {"7.jpg", "8.jpg.1"}
    assert sum(len(dataset.images(split)) for split in SPLITS) == 59


def test_many_skips_stop_the_run(load):
    with pytest.raises(FedaimError, match=r"11 of 71 items cannot be used: gone\d+\.jpg is not in"):
        load([*NAMES, *(f"gone{i}.jpg" for i in range(11))])


@pytest.mark.parametrize("name", ["../secret.jpg", "..\\secret.jpg", "a/../../secret.jpg", "C:\\x\\1.jpg", None])
def test_a_path_that_leaves_the_folder_is_refused(load, tmp_path, name):
    write_images(tmp_path, ["secret.jpg"])
    with pytest.raises(FedaimError, match=r"all\.csv: .* leads out of"):
        load([*NAMES, name or tmp_path / "secret.jpg"])


def test_a_link_out_of_the_folder_needs_consent(load, tmp_path):
    (tmp_path / "images/link.jpg").symlink_to(write_images(tmp_path, ["secret.jpg"]) / "secret.jpg")
    with pytest.raises(FedaimError, match="follow_links"):
        load([*NAMES, "link.jpg"])
    assert "link.jpg" in load([*NAMES, "link.jpg"], follow_links=True).digests


def test_names_are_matched_loosely_but_never_guessed(tmp_path):
    folder = ImageFolder(write_images(tmp_path, ["a/x.jpg", "b/x.jpg", "b/COCO_val2014_000000000042.jpg"]))
    assert folder.locate("42") == "b/COCO_val2014_000000000042.jpg"
    assert folder.locate("data/A/X.JPG") == folder.locate(str(tmp_path / "a/x.jpg")) == "a/x.jpg"
    assert folder.locate("c/x.jpg") is None
    with pytest.raises(FedaimError, match=r"could be a/x\.jpg or b/x\.jpg"):
        folder.locate("x.jpg")


def test_a_renamed_copy_of_a_test_image_is_found_in_training(load, tmp_path):
    clean = load()
    assert find_overlaps({"a": clean}) == []
    shutil.copy(tmp_path / "images" / clean.images("test")[0], tmp_path / "images" / clean.images("train")[0])
    found = {(o.trainer, o.holder, o.example) for o in find_overlaps({"a": load(), "b": clean}) if o.spoils_scores}
    assert found == {("a", holder, clean.images("test")[0]) for holder in "ab"}


@needs_real_data
def test_flickr8k_as_published():
    client = load_federation(SHARED / "federations/ftl.toml", {"clients.flickr.limit": 20}).clients[0]
    dataset = load_dataset(client)
    assert [len(sample.references) for sample in dataset.splits["test"]] == [5] * 20
    assert Skipped("2258277193_586949ec62.jpg.1", "is not in the images folder") in dataset.skipped
