from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedaim.data.images.loading import file_digest
from fedaim.data.samples import Dataset
from fedaim.features.cache import FeatureCache
from tests.support import write_images


class RedValue:
    batch_size, frames, in_int8 = 2, 1, False

    def __init__(self, key, stop_after=99):
        self.key, self.stop_after, self.seen = key, stop_after, 0

    def workers(self):
        return ThreadPoolExecutor(1)

    def extract(self, images):
        if self.seen >= self.stop_after:
            raise KeyboardInterrupt
        self.seen += len(images)
        return np.array([np.full((3, 4), image.getpixel((0, 0))[0]) for image in images])


def dataset_in(folder, prefix):
    names = [f"{prefix}{i}.png" for i in range(5)]
    write_images(folder, names)
    return Dataset(folder, {}, {name: file_digest(folder / name) for name in names})


def test_only_what_is_missing_or_damaged_is_extracted(tmp_path):
    first, renamed = dataset_in(tmp_path, "a"), dataset_in(tmp_path, "b")
    with pytest.raises(KeyboardInterrupt):
        FeatureCache(RedValue("red", stop_after=4)).fill(first)
    cache, digests = FeatureCache(RedValue("red")), list(renamed.digests.values())
    cache.path(digests[0]).write_bytes(cache.path(digests[0]).read_bytes()[:-3])
    cache.fill(renamed)
    assert cache.extractor.seen == 2
    assert cache.load(digests).frames[:, 0, 0, 0].tolist() == [0, 53, 106, 159, 212]

    other = FeatureCache(RedValue("another extractor"))
    other.fill(first)
    assert other.extractor.seen == 5
