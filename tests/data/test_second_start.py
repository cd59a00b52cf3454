import os
import time
from unittest.mock import patch

import pytest

from fedaim import FedaimError
from fedaim.data.containers import parquet_images
from fedaim.data.images import checks
from fedaim.features.cache import FeatureCache
from tests.data.sites import load_site, png, write_files
from tests.data.test_feature_cache import RedValue
from tests.data.test_packed_images import write_parquet

FILES = {f"{n}.{kind}": png(n) if kind == "png" else "A photo" for n in range(5) for kind in ("png", "txt")}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDAIM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start(folder, task="captioning", **settings):
    """The data set, and how many images were decoded for it."""
    time.sleep(0.03)  # files that have only just been written are not remembered
    with patch.object(checks, "read_frames", wraps=checks.read_frames) as decode:
        return load_site(folder, task, **settings), decode.call_count


@pytest.mark.parametrize("images", ["images", "a.zip", "a.tar"])
def test_nothing_is_decoded_twice(tmp_path, images):
    write_files(tmp_path / images, FILES)
    (first, decoded), (second, again) = start(tmp_path, images=images), start(tmp_path, images=images)
    assert (decoded, again) == (5, 0) and first.digests == second.digests


def test_the_images_of_a_parquet_file_are_not_even_read_twice(tmp_path):
    write_parquet(tmp_path / "a.parquet", range(5))
    first, _ = start(tmp_path, "vqa", images="a.parquet")
    with patch.object(parquet_images, "_cells", side_effect=AssertionError):
        assert start(tmp_path, "vqa", images="a.parquet")[0].digests == first.digests
    write_parquet(tmp_path / "a.parquet", range(1, 6))
    assert start(tmp_path, "vqa", images="a.parquet")[0].digests != first.digests


def test_a_replaced_image_is_noticed_though_its_size_and_time_are_the_same(tmp_path):
    path = write_files(tmp_path / "images", FILES) / "1.png"
    path.write_bytes(png(1).ljust(200))
    (first, _), before = start(tmp_path), path.stat()
    path.write_bytes(png(9).ljust(200))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    second, decoded = start(tmp_path)
    assert decoded == 1 and second.digests["1.png"] != first.digests["1.png"]


def test_a_damaged_or_unwritable_memory_only_costs_time(tmp_path, cache, monkeypatch):
    write_files(tmp_path / "images", FILES)
    first, _ = start(tmp_path)
    (file,) = cache.glob("checked-v1/*")
    file.write_text(file.read_text().replace(first.digests["1.png"], "0" * 64))
    assert start(tmp_path) == (first, 5)
    monkeypatch.setenv("FEDAIM_CACHE", str(file))
    assert start(tmp_path) == (first, 5)


def test_an_image_that_changes_after_its_check_is_not_filed_under_its_old_content(tmp_path):
    write_files(tmp_path / "images", FILES)
    dataset, _ = start(tmp_path)
    write_files(tmp_path / "images", {"1.png": png(9)})
    with pytest.raises(FedaimError, match=r"1\.png: has changed since it was checked"):
        FeatureCache(RedValue("red")).fill(dataset)
