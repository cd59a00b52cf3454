"""Samples of several frames: lists, DICOM series and files, NIfTI volumes and videos."""

import gzip
import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedaim.data.images.loading import UnreadableImage
from fedaim.data.images.pictures import as_source, frames_in
from fedaim.data.overlap import find_overlaps
from tests.data.sites import all_samples, load_site, png, write_files, write_scan
from tests.data.volumes import rearranged, voxels, write_multiframe, write_nifti, write_series, write_video

pydicom, nibabel = pytest.importorskip("pydicom"), pytest.importorskip("nibabel")
pytest.importorskip("av")
PYDICOM, NIBABEL = Path(pydicom.__file__).parent / "data/test_files", Path(nibabel.__file__).parent / "tests/data"
AXIAL = (0, 1, 2), (False,) * 3
ARRANGEMENTS = st.tuples(st.permutations(range(3)), st.tuples(*[st.booleans()] * 3))


def frames(path, most=1000):
    return np.stack([np.asarray(picture) for picture in frames_in(as_source(path), most).pictures]).astype(int)


def stretched(values):
    values = np.asarray(values, float)
    return (255 * (values - values.min()) / np.ptp(values)).round()


def site_with(folder, cells, **settings):
    """Each entry is a row's `image`, beside ten plain pictures."""
    write_files(folder / "images", {f"{n}.png": png(n) for n in range(20)})
    rows = [{"image": image, "caption": f"text {n}"} for n, image in enumerate([*cells, *range(10, 20)])]
    (folder / "rows.json").write_text(json.dumps(rows))
    return load_site(folder, annotations="rows.json", **settings)


def numbers(dataset, caption="text 0", most=16):
    (sample,) = [sample for sample in all_samples(dataset) if caption in sample.references]
    return [frame.getpixel((0, 0))[0] for frame in dataset.open_frames(sample.image, most)]


@settings(max_examples=15)
@given(ARRANGEMENTS, ARRANGEMENTS, ARRANGEMENTS, st.integers(1, 8), st.booleans())
def test_one_volume_gives_the_same_frames_in_every_format_and_orientation(tmp_path_factory, a, b, c, most, is_cubic):
    folder, volume = tmp_path_factory.mktemp("volume"), voxels()
    spacing = np.array([0.6, 0.7, 0.7] if is_cubic else [3.0, 0.8, 0.7])
    write_series(folder / "series", *rearranged(volume, *a, spacing))
    write_multiframe(folder / "one.dcm", *rearranged(volume, *b, spacing))
    write_nifti(folder / "one.nii.gz", *rearranged(volume, *c, spacing))
    taken = min(most, 7)
    expected = stretched(volume[((np.arange(taken) + 0.5) * 7 / taken).astype(int)])
    for name in ("series", "one.dcm", "one.nii.gz"):
        assert np.abs(frames(folder / name, most)[..., 0] - expected).max() <= 1, name
        assert np.array_equal(frames(folder / name, most), frames(folder / "series", most)), name


def test_thick_sagittal_and_coronal_slices_stay_the_frames_with_the_head_on_top(tmp_path):
    volume = voxels()
    write_series(tmp_path / "side", *rearranged(volume, (2, 0, 1), (False, True, False), np.array([1, 1, 4.0])))
    write_nifti(tmp_path / "front.nii", *rearranged(volume, *AXIAL, np.array([1, 4.0, 1])))
    assert np.abs(frames(tmp_path / "side")[..., 0] - stretched(volume.transpose(2, 0, 1)[:, ::-1])).max() <= 1
    assert np.abs(frames(tmp_path / "front.nii")[..., 0] - stretched(volume.transpose(1, 0, 2)[:, ::-1])).max() <= 1


@pytest.mark.parametrize("name", ["anatomical.nii", "example4d.nii.gz", "example_nifti2.nii.gz", "functional.nii"])
def test_nibabels_volumes_match_its_own_reorientation(name):
    voxels = nibabel.as_closest_canonical(nibabel.load(NIBABEL / name)).get_fdata()  # to the right, front and head
    header, volume = (
        nibabel.load(NIBABEL / name).header,
        (voxels if voxels.ndim == 3 else voxels[..., 0]).T[:, ::-1, ::-1],
    )
    low, high = (
        (header["cal_min"], header["cal_max"])
        if header["cal_max"] > header["cal_min"]
        else (volume.min(), volume.max())
    )
    assert np.abs(frames(NIBABEL / name)[..., 0] - 255 * ((volume - low) / (high - low)).clip(0, 1)).max() <= 1


def test_pydicoms_series_and_files_of_several_frames_are_read_rightly():
    scans = sorted(
        map(pydicom.dcmread, (PYDICOM / "dicomdirtests/98892001/CT5N").iterdir()), key=lambda s: s.SliceLocation
    )
    shown = [pydicom.pixels.apply_voi_lut(pydicom.pixels.apply_modality_lut(s.pixel_array, s), scans[2]) for s in scans]
    ends = pydicom.pixels.apply_voi_lut(np.array([-1e9, 1e9]), scans[2])
    expected = 255 * (np.array(shown) - ends[0]) / np.ptp(ends)
    assert np.abs(frames(PYDICOM / "dicomdirtests/98892001/CT5N")[..., 0] - expected).max() <= 1
    for name in ("rtdose.dcm", "rtdose_rle.dcm"):
        dose = pydicom.dcmread(PYDICOM / name).pixel_array
        assert np.abs(frames(PYDICOM / name)[..., 0] - stretched(dose)).max() <= 1
    for name in ("examples_ybr_color.dcm", "SC_rgb_rle_2frame.dcm"):  # an ultrasound clip, and two colour frames
        assert np.array_equal(frames(PYDICOM / name), pydicom.dcmread(PYDICOM / name).pixel_array)


@pytest.mark.parametrize(
    ("folder", "reason"),
    [("77654033/CT2", "missing slices"), ("98892003/MR2", "holds 3 DICOM series"), ("98892003/MR700", "not parallel")],
)
def test_pydicoms_folders_that_are_no_volume_say_why(folder, reason):
    with pytest.raises(UnreadableImage, match=reason):
        frames(PYDICOM / "dicomdirtests" / folder)


@pytest.mark.parametrize("suffix", ["mp4", "avi", "mkv", "webm"])
def test_a_video_is_sampled_evenly(tmp_path, suffix):
    path = write_video(tmp_path / f"clip.{suffix}", range(0, 200, 5))
    assert np.abs(frames(path, 4)[:, 8, 8, 0] - [25, 75, 125, 175]).max() <= 3
    assert frames(path.read_bytes()).shape == (40, 16, 32, 3)


def test_a_video_is_turned_upright(tmp_path):
    assert frames(write_video(tmp_path / "phone.mp4", [0, 9], rotation=90)).shape == (2, 32, 16, 3)


@pytest.mark.parametrize("name", ["series", "one.dcm", "one.nii.gz", "clip.mp4"])
def test_a_long_sample_is_never_held_whole(tmp_path, name):
    array, steps = rearranged(np.zeros((120, 256, 256), np.uint16), *AXIAL)
    if name == "clip.mp4":
        write_video(tmp_path / name, range(120), (256, 256))
    else:
        writer = {"series": write_series, "one.dcm": write_multiframe, "one.nii.gz": write_nifti}[name]
        writer(tmp_path / name, array, steps)
    frames_in(as_source(tmp_path / name), 1)
    tracemalloc.start()
    found = frames_in(as_source(tmp_path / name), 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(found.pictures), found.length) == (2, 120) and peak < array.nbytes / 2


def test_each_fault_is_named_and_skipped(tmp_path):
    images, (array, steps) = tmp_path / "images", rearranged(voxels(), *AXIAL)
    write_series(images / "gap", array, steps)[3].unlink()
    (cut := write_series(images / "damaged", array, steps)[5]).write_bytes(cut.read_bytes()[:-50])
    write_series(images / "mixed", array, steps)
    write_scan(images / "mixed/other.dcm", array[0], SeriesInstanceUID="1.2.8")
    write_files(images / "pictures", {"a.png": png(1), "b.png": png(2), "c.png": png(3), "d.dcm": b""})
    write_video(images / "empty.mkv", [])
    (cut := write_video(images / "cut.mp4", range(200))).write_bytes(cut.read_bytes()[:-600])
    (cut := write_nifti(images / "cut.nii", array, steps)).write_bytes(cut.read_bytes()[:-50])
    (header := nibabel.Nifti1Header()).set_data_shape((2000, 2000, 2000))
    (images / "huge.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(400)))
    reasons = {
        "gap": "missing slices: its gaps run from 3 to 6 mm",
        "damaged": "has IM",
        "mixed": "holds 2 DICOM series",
        "pictures": "only slices or only pictures",
        "empty.mkv": "is a video",
        "cut.mp4": "cut short",
        "cut.nii": "cut short",
        "huge.nii.gz": "over 2 billion voxels",
        "1.png;lost.png": "has lost.png, which is not in the images folder",
    }
    skipped = {skip.item: skip.reason for skip in site_with(tmp_path, reasons).skipped}
    assert skipped.keys() == reasons.keys() and all(reasons[item] in reason for item, reason in skipped.items()), (
        skipped
    )
    assert "pixels are damaged" in skipped["damaged"]


@pytest.mark.parametrize(
    "cell",
    [
        *(["3.png", "1.png", "2"], "3.png|1.png|2.png", "3.png; 1.png; 2.PNG", "3, 1, 2", "['3.png' '1.png' '2.png']"),
        *('["3.png", "1.png", "2.png"]', "[3.png, 1.png, 2.png]", "3.png 1.png 2.png", "3.png\n1.png\n2.png"),
    ],
)
def test_a_list_keeps_its_order_however_it_is_written(tmp_path, cell):
    dataset = site_with(tmp_path, [cell])
    assert numbers(dataset) == [3, 1, 2] and numbers(dataset, most=1) == [1]
    assert dataset.lengths == {"3.png | 1.png | 2.png": 3} and "1.png" not in dataset.unnamed and not dataset.skipped


def test_a_name_with_a_comma_is_one_image_and_so_is_a_list_of_one(tmp_path):
    write_files(tmp_path / "images", {"sub/left, 2.png": png(99)})
    assert numbers(site_with(tmp_path, ["left, 2.png"])) == [99]
    assert site_with(tmp_path, [["3.png"]]).content_id() == site_with(tmp_path, ["3.png"]).content_id()


def test_a_series_is_known_by_its_content_also_in_an_archive_and_a_change_is_noticed(tmp_path):
    files = write_series(tmp_path / "images/case/12", *rearranged(voxels(), *AXIAL))
    first = site_with(tmp_path, ["case/12"])
    shutil.make_archive(tmp_path / "images", "zip", tmp_path / "images")
    assert site_with(tmp_path, ["case/12"], images="images.zip").digests == first.digests
    files[0].rename(files[0].with_name("IM0"))
    assert site_with(tmp_path, ["CASE/12/"]).key("case/12") == first.key("case/12")
    files[-1].unlink()
    assert site_with(tmp_path, ["case/12"]).lengths == {"case/12": 6}


@given(st.lists(st.lists(st.integers(0, 59), min_size=1, max_size=3), min_size=5, max_size=15))
def test_no_frame_is_in_two_splits(tmp_path_factory, lists):
    folder = tmp_path_factory.mktemp("site")
    write_files(folder / "images", {f"f{n}.png": png(100 + n) for n in range(60)})
    dataset = site_with(folder, [[f"f{n}.png" for n in one] for one in lists])
    seen = [{file for image in dataset.images(split) for file in dataset.contents(image)} for split in dataset.splits]
    assert sum(map(len, seen)) == len(set.union(*seen)) and not dataset.skipped


def test_a_frame_that_another_site_holds_out_is_an_overlap(tmp_path):
    sites = {}
    for name, split, image in (("a", "train", ["1.png", "2.png"]), ("b", "test", ["2.png", "3.png"])):
        write_files(tmp_path / name / "images", {f"{n}.png": png(n + 50 * (name == "b") * (n > 3)) for n in range(9)})
        rows = [(image, split), ("6", "train"), ("7", "val"), ("8", "test")]
        (tmp_path / name / "rows.json").write_text(
            json.dumps([{"image": i, "caption": "x", "split": s} for i, s in rows])
        )
        sites[name] = load_site(tmp_path / name, annotations="rows.json")
    assert [(o.trainer, o.holder, o.split, o.images) for o in find_overlaps(sites)] == [("a", "b", "test", 1)]
