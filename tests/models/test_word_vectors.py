"""A concept word is embedded once."""

import hashlib

import numpy as np
import pytest

from fedaim.data.scenes import concept_words
from fedaim.features.backbones import open_backbone
from fedaim.features.cache import FeatureStore
from fedaim.features.word_vectors import word_vectors
from tests.models.test_backbones import save_backbone

WORDS = concept_words()[:12]


@pytest.fixture
def counted(tmp_path, monkeypatch):
    """A backbone with an empty cache, the vectors of WORDS, and the words that it embeds from now on."""
    monkeypatch.setenv("FEDAIM_CACHE", str(tmp_path / "cache"))
    backbone, embedded = open_backbone(save_backbone(tmp_path / "siglip", "siglip")), []
    embed, backbone.batch_size = backbone.embed_words, 1

    def counting(words):
        if "stop" in words:
            raise KeyboardInterrupt
        embedded.extend(words)
        return embed(words)

    backbone.embed_words = counting
    return backbone, embed(WORDS), embedded


def test_another_list_and_an_interrupted_one_reuse_what_was_done(counted):
    backbone, expected, embedded = counted
    with pytest.raises(KeyboardInterrupt):
        word_vectors(backbone, [*WORDS[4:], "stop"])
    assert word_vectors(backbone, WORDS) == pytest.approx(expected, abs=2e-3)
    assert embedded == [*WORDS[4:], *WORDS[:4]]


def test_a_list_that_an_earlier_release_cached_serves_itself_and_a_longer_one(counted):
    backbone, expected, embedded = counted
    digest = hashlib.sha256("\n".join(["words", *WORDS[:9]]).encode()).hexdigest()
    FeatureStore(backbone.key).put(digest, expected[:9])
    assert np.array_equal(word_vectors(backbone, WORDS[:9]), expected[:9].astype(np.float16)) and not embedded
    assert word_vectors(backbone, WORDS) == pytest.approx(expected, abs=2e-3) and embedded == WORDS[9:]
