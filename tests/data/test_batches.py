from itertools import pairwise

from hypothesis import example, given
from hypothesis import strategies as st

from fedaim.features.batches import Batches


@given(st.integers(0, 2_000), st.integers(1, 1_000))
@example(51, 50)
@example(1_001, 1_000)
def test_a_spread_has_as_many_images_as_were_asked_for_evenly_spaced(images, count):
    spread = Batches(None, list(range(images)), [[i] for i in range(images)]).spread(count)
    assert len(spread) == min(images, count) and spread.groups == [[i] for i in spread.digests]
    gaps = [later - earlier for earlier, later in pairwise([*spread.digests, images])]
    assert not images or 0 < max(gaps) <= min(gaps) + 1
