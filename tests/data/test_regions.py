import base64
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedaim
from fedaim import FedaimError
from fedaim.data.dataset import load_dataset
from fedaim.data.images.folder import ImageFolder
from fedaim.data.images.loading import file_digest
from fedaim.features import bottom_up
from fedaim.features.cache import FeatureStore
from fedaim.features.regions import BOX, CONFIDENCE
from fedaim.settings.data import DataSettings
from tests.support import NO_DOWNLOAD, TINY, as_flags, write_images


def cells(image_id, count=3, size=5, **changes):
    random = np.random.default_rng(count)
    boxes, vectors = np.tile([20, 10, 100, 50], (count, 1)), random.normal(size=(count, size))
    encoded = (base64.b64encode(array.astype("<f4").tobytes()).decode() for array in (boxes, vectors))
    return list(
        {
            **dict(zip(bottom_up.COLUMNS, (str(image_id), "200", "50", str(count), *encoded), strict=True)),
            **changes,
        }.values()
    )


@pytest.fixture
def imported(tmp_path):
    folder = write_images(tmp_path / "images", ["COCO_val2014_000000000042.jpg"])

    def read(text):
        (tmp_path / "regions.tsv").write_bytes(text.encode())
        store = FeatureStore(f"test-{tmp_path.name}")
        counts = bottom_up.import_regions([tmp_path / "regions.tsv"], ImageFolder(folder), store)
        return counts, store.load([file_digest(path) for path in folder.iterdir()]).frames[0, 0]

    return read


@given(
    st.integers(1, 50),
    st.sampled_from("\t,;"),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["", "\ufeff"]),
    st.booleans(),
    st.sampled_from(["{}", "b'{}'", '"{}"']),
)
def test_rows_as_people_save_them(imported, count, separator, ending, mark, header, wrapping):
    rows = [[*row[:4], *map(wrapping.format, row[4:])] for row in (cells(7), cells(42, count))]
    rows = [["Regions of 2014", ""], [name.upper() for name in bottom_up.COLUMNS]] * header + rows
    counts, regions = imported(mark + "".join(separator.join(row) + ending for row in rows))
    vectors, kept = np.random.default_rng(count).normal(size=(count, 5)), min(count, 36)
    assert counts == (1, 1) and regions.shape == (37, 5 + 6)
    assert regions[: 1 + kept, :5] == pytest.approx(np.vstack([vectors.mean(0), vectors[:kept]]), abs=2e-3)
    assert regions[1, BOX] == pytest.approx([0.1, 0.2, 0.5, 1], abs=1e-3)
    assert regions[1:, CONFIDENCE].tolist() == [1] * kept + [0] * (36 - kept)


def test_a_header_decides_the_order_of_columns(imported):
    _, expected = imported("\t".join(cells(42)))
    header, row = ["note", *(name.replace("_", " ") for name in bottom_up.COLUMNS[::-1])], ["", *cells("42.0")[::-1]]
    assert np.array_equal(imported("\t".join(header) + "\r" + "\t".join(row))[1], expected)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (cells(42)[:5], "has 5 columns"),
        (cells(42, num_boxes="4"), "not those of 4 regions"),
        (cells(42, features="AAA"), "base64 cell is damaged"),
        (cells(42, image_w="0"), "not a real one"),
        (cells(42, count=1, features=base64.b64encode(np.float32([1e9] * 5).tobytes()).decode()), "too large"),
        (cells(42, size=6), "differ in size"),
        (cells("../42.jpg"), "leads out of"),
        (["x" * 5000], "is longer than"),
    ],
)
def test_a_bad_row_is_named(imported, monkeypatch, row, message):
    monkeypatch.setattr(bottom_up, "MAX_REGION_ROW_BYTES", 4000)
    with pytest.raises(FedaimError, match=f"regions.tsv, line 2: .*{message}"):
        imported("\t".join(cells(42)) + "\n" + "\t".join(row))


def test_a_federation_trains_on_imported_regions(cli, federation, tmp_path):
    overrides = {**TINY, "rounds": 1, **NO_DOWNLOAD, "features.backbone": "imported:mine"}
    assert "import-regions" in cli("run", federation, "--out", tmp_path / "run", *as_flags(overrides)).error
    (tmp_path / "all.tsv").write_text("\n".join("\t".join(cells(i, 1 + i)) for i in range(30)))
    for images in federation.parent.glob("*/images"):
        assert (
            "Imported 30"
            in cli("data", "import-regions", tmp_path / "all.tsv", "--images", images, "--name", "mine").out
        )
    assert "accuracy" in fedaim.run(federation, tmp_path / "run", overrides=overrides)["site-c"]
    assert (
        "cannot name" in cli("data", "import-regions", tmp_path / "all.tsv", "--images", images, "--name", "../x").error
    )


def test_true_boxes_reach_their_training_images(federation, tmp_path):
    def load(**changes):
        image = {"id": 5, "file_name": "SCENE_0001.PNG", "width": 200, "height": 100}
        found = {"image_id": 5, "category_id": 3, "bbox": [20, 50, 100, 25.0], "segmentation": [[1, 2]], **changes}
        content = {"images": [image], "annotations": [found], "categories": [{"id": 3, "name": "dog"}]}
        (tmp_path / "boxes.json").write_text(json.dumps(content))
        site = federation.parent / "site-a"
        files = {"train": site / "captions_train.json", "boxes": tmp_path / "boxes.json"}
        return load_dataset(DataSettings(task="captioning", images=site / "images", **files))

    boxed = {sample.image: sample.objects for sample in load().splits["train"] if sample.objects}
    assert boxed == {"scene_0001.png": (("dog", (0.1, 0.5, 0.6, 0.75)),)}
    assert load().content_id() != load(bbox=[1, 2, 3, 4]).content_id()
    with pytest.raises(FedaimError, match=r"boxes\.json, annotations 1 bbox"):
        load(bbox=[1, 2])
    with pytest.raises(FedaimError, match=r"annotations 1: names an image or a category"):
        load(category_id=9)


def test_mamba_nd_is_refused_on_imported_regions(cli, federation):
    flags = as_flags({**NO_DOWNLOAD, "features.backbone": "imported:mine", "model.encoder": "mamba-nd"})
    assert "Mamba-ND scans the rows and columns of a grid" in cli("data", "check", federation, *flags).error
