import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from fedaim.features.regions import overlap_ratios
from fedaim.models.vqa.counting import MOST, Counter


@given(st.lists(st.integers(1, 3), max_size=3), st.randoms())
def test_an_object_counts_once_however_many_boxes_cover_it(copies, random):
    objects = [i for i, count in enumerate(copies) for _ in range(count)]
    regions = [(30.0, i) for i in objects] + [(-30.0, 5 + i) for i in range(14 - len(objects))]
    random.shuffle(regions)
    boxes = torch.tensor([[i / 20, 0, (i + 1) / 20, 1] for _, i in regions])
    counted = Counter()(torch.tensor([relevance for relevance, _ in regions]), boxes)
    assert counted.tolist() == pytest.approx([float(n == len(copies)) for n in range(MOST + 1)], abs=1e-3)


def test_overlap_matches_torchvision():
    corners = torch.rand(9, 2, 2, generator=torch.Generator().manual_seed(0)).sort(dim=1).values.flatten(1)
    torch.testing.assert_close(overlap_ratios(corners[:4], corners[4:]), box_iou(corners[:4], corners[4:]))
