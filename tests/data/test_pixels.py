"""One picture, written in every type, scale, band order and container, decodes alike."""

import gzip
import io
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from imagecodecs import jpeg2k_encode, png_encode
from PIL import Image, ImageOps

from fedaim import FedaimError
from fedaim.data.containers.archives import archive_files
from fedaim.data.images.loading import UnreadableImage
from fedaim.data.images.pictures import as_source, frames_in
from fedaim.settings.view import View
from tests.data.sites import all_samples, load_site, png, write_files, write_scan
from tests.data.volumes import write_video

nibabel, sitk = pytest.importorskip("nibabel"), pytest.importorskip("SimpleITK")
pytest.importorskip("pydicom")
TYPES = "uint8 int8 uint16 int16 uint32 int32 float32 float64".split()
GEO = (34735, "H", 4, (1, 1, 0, 0))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")
SHAPE, PADDED = (20, 24), np.s_[:5, 3:]


def seen(picture, most=16, **view):
    return np.array(frames_in(as_source(picture, View(**view)), most).pictures, int)


def tiff(path, values, fill=None, tags=(), **options):
    tags = [*tags, (42113, "s", 0, str(fill))] if fill is not None else tags
    photometric = "rgb" if values.shape[2:] == (3,) else "minisblack"
    tifffile.imwrite(
        path := path.with_suffix(".tif"), values, extratags=tags, **{"photometric": photometric, **options}
    )
    return path


def png_file(path, values, fill):
    return png_encode(values) if values.dtype in ("uint8", "uint16") and fill is None else None


def jpeg_2000(path, values, fill):
    return jpeg2k_encode(values, reversible=True) if values.dtype in ("uint8", "uint16") and fill is None else None


def pgm(path, values, fill):
    if values.dtype not in ("uint8", "uint16") or fill is not None:
        return None
    header = f"P5 {SHAPE[1]} {SHAPE[0]} {np.iinfo(values.dtype).max}\n"
    return header.encode() + values.astype(values.dtype.newbyteorder(">")).tobytes()


def dicom(path, values, fill, photometric="MONOCHROME2"):
    if (
        values.dtype.kind == "f"
        or values.itemsize > 2
        or (values.ndim == 3 and (values.dtype != "uint8" or fill is not None))
    ):
        return None
    write_scan(path, values, "RGB" if values.ndim == 3 else photometric)
    if fill is not None:
        scan = pytest.importorskip("pydicom").dcmread(path)
        scan.add_new("PixelPaddingValue", "SS" if values.dtype.kind == "i" else "US", int(fill))
        scan.save_as(path)
    return path


def volume(suffix, **options):
    """As ITK writes it. These formats know no padding but NaN, which ITK's readers keep."""

    def write(path, values, fill):
        if fill is not None and not np.isnan(fill):
            return None
        image = sitk.GetImageFromArray(values[None], isVector=values.ndim == 3)
        sitk.WriteImage(image, path := path.with_name(f"volume{suffix}"), **options)
        return path

    return write


def array(path, values, fill):
    """Only these types say that they are a file's values, and not a picture's."""
    return values if values.dtype.kind in "iu" and values.itemsize <= 2 and fill is None else None


def negative(values):
    return ~values if values.dtype.kind in "iu" else -values


def is_grey(write):
    return lambda path, values, fill: write(path, values, fill) if values.ndim == 2 else None


def as_negative(write):
    return is_grey(
        lambda path, v, fill: write(path, negative(v), fill if fill is None else negative(v.dtype.type(fill)))
    )


CONTAINERS = {
    "TIFF": tiff,
    "big-endian BigTIFF in tiles": lambda *a: tiff(*a, bigtiff=True, byteorder=">", tile=(16, 16), compression="zlib"),
    "GeoTIFF in LZW strips": lambda *a: tiff(*a, tags=[GEO], rowsperstrip=3, compression="lzw", predictor=True),
    "TIFF with a plane for each colour": lambda path, v, fill: (
        tiff(path, np.moveaxis(v, 2, 0), fill, photometric="rgb", planarconfig="separate") if v.ndim == 3 else None
    ),
    "TIFF whose minimum is white": as_negative(lambda *a: tiff(*a, photometric="miniswhite")),
    "PNG": png_file,
    "JPEG 2000": jpeg_2000,
    "PGM": is_grey(pgm),
    "DICOM": dicom,
    "MONOCHROME1": as_negative(lambda *a: dicom(*a, "MONOCHROME1")),
    **{suffix: volume(suffix) for suffix in (".nii.gz", ".hdr", ".mhd", ".nhdr")},
    **{suffix: volume(suffix, useCompression=True) for suffix in (".mha", ".nrrd")},
    "NumPy": array,
}


@st.composite
def pictures(draw, dtype, bands):
    """The picture in 8 bits, the same in the type at some scale, and the value of any padding."""
    picture = np.random.default_rng(draw(st.integers(0, 99))).integers(1, 256, (*SHAPE, *bands))
    is_padded = draw(st.booleans())
    picture[-1, 0], picture[-1, 1] = is_padded and np.dtype(dtype).itemsize == 1, 255  # a byte has none to spare
    if np.dtype(dtype).kind == "f":
        step, fill = 10.0 ** draw(st.integers(-6, 6)), draw(st.sampled_from([np.nan, -9999e9, np.finfo("f4").min]))
        start = step * draw(st.integers(-1000, 1000))
    else:
        least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        step = draw(st.integers(1, max(1, (most - least - 2) // 255)))
        start = least if most < 256 else draw(st.integers(least + 1, most - 1 - 255 * step))
        fill = least if most < 256 else draw(st.sampled_from([least, most]))
    values = (start + step * picture).astype(dtype)
    if is_padded:
        values[PADDED], picture[PADDED] = fill, 0
    return picture, values, values[PADDED].flat[0] if is_padded else None


@pytest.mark.parametrize("bands", [(), (3,)], ids=["grey", "colour"])
@pytest.mark.parametrize("dtype", TYPES)
@settings(max_examples=5)
@given(st.data())
def test_every_type_scale_and_container_decodes_alike(tmp_path, dtype, bands, data):
    picture, values, fill = data.draw(pictures(dtype, bands))
    for name, write in CONTAINERS.items():
        if (written := write(tmp_path / "scan", values, fill)) is not None:
            assert np.abs(seen(written)[0] - picture.reshape(*SHAPE, -1)).max() <= 1, name


@settings(max_examples=25)
@given(st.sampled_from(TYPES).flatmap(lambda dtype: pictures(dtype, (3,))), st.permutations(range(6)))
def test_every_band_order_decodes_alike(tmp_path, drawn, order):
    picture, values, fill = drawn
    six = np.concatenate([values, np.zeros_like(values)], axis=2)[..., order]
    planes, bands = np.moveaxis(six, 2, 0), [order.index(band) + 1 for band in range(3)]
    for stored, options in (
        (six, {"planarconfig": "contig", "tags": [GEO]}),
        (planes, {"planarconfig": "separate"}),
        (planes, {"ome": True, "metadata": {"axes": "CYX"}}),
        (planes, {}),  # a page for each band
        (six, {}),  # a page for each row
    ):
        assert np.abs(seen(tiff(tmp_path / "scene", stored, fill, **options), bands=bands) - picture).max() <= 1, (
            options
        )


@pytest.mark.parametrize("stray", [1e6, -32767, -9999, 65535, np.inf, -3e38])
def test_stray_values_and_no_data_that_is_not_declared_do_not_set_the_scale(tmp_path, stray):
    values = np.tile(np.arange(256, dtype=np.float32), (10, 1))
    values[0, : 10 if stray == 1e6 else None] = stray
    assert (seen(tiff(tmp_path / "a", values))[0, 1:, :, 0] == np.arange(256)).all()


def test_a_long_tail_does_not_leave_the_rest_dark(tmp_path):
    rng = np.random.default_rng(0)
    radar = rng.exponential(1, (100, 100)) * rng.lognormal(-3, 1, (100, 100))
    land = rng.normal(900, 250, (100, 100))
    radar[0], land[0] = 300 * radar[0], 9000  # a town, and a cloud
    for values in (radar, land):
        assert np.percentile(seen(tiff(tmp_path / "a", values.astype(np.float32))), 90) > 64


def test_a_thumbnail_that_comes_first_is_not_the_picture(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(np.full((4, 4), 9, np.uint8), subfiletype=1, metadata=None)
        file.write(np.full(SHAPE, 200, np.uint8), metadata=None)
    assert np.array_equal(seen(tmp_path / "a.tif"), np.full((1, *SHAPE, 3), 200))


def test_the_fourth_band_of_jpeg_2000_is_not_transparency():
    scene = jpeg2k_encode(np.full((*SHAPE, 4), (200, 40, 30, 20), np.uint8), reversible=True)
    assert [seen(scene, bands=bands)[0, 0, 0].tolist() for bands in (None, [4, 1, 2])] == [[200, 40, 30], [20, 200, 40]]


def test_the_users_window_comes_before_the_files_and_leaves_pictures_alone(tmp_path):
    values = np.array([[-1350, -600, 150]], np.int16)
    for path in (write_scan(tmp_path / "ct", values, WindowCenter=40, WindowWidth=400), tiff(tmp_path / "ct", values)):
        assert seen(path, window="lung")[0, 0, :, 0].tolist() == [0, 128, 255]
    assert seen(png(77), window="lung")[0, 0, 0].tolist() == [77, 0, 0]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"window": "lungs"}, "Did you mean.*lung"),
        ({"window": [400, -40]}, "centre first"),
        ({"window": 40}, "a centre and a width"),
        ({"bands": [0, 1, 2]}, "counted from 1"),
    ],
)
def test_a_wrong_window_or_band_is_explained(tmp_path, setting, message):
    with pytest.raises(FedaimError, match=message):
        load_site(tmp_path, **setting)


def test_transparency_and_orientation_count_in_16_bits_too(tmp_path):
    picture = np.random.default_rng(0).integers(0, 256, (*SHAPE, 4), np.uint8)
    picture[..., 3], picture[PADDED] = 255, 0
    deep = picture.astype(np.uint16) * 257
    assert (seen(png_encode(deep)) == seen(Image.fromarray(picture))).all()
    (image := Image.fromarray(picture)).getexif()[0x0112] = 6
    path = tiff(tmp_path / "a", deep, tags=[(274, "H", 1, 6)], photometric="rgb", extrasamples=["unassalpha"])
    assert (seen(path) == seen(ImageOps.exif_transpose(image))).all()


def test_a_tiff_stack_has_frames_and_a_pyramid_has_one(tmp_path):
    stack = np.arange(5, dtype=np.uint16)[:, None, None] * np.full(SHAPE, 1000, np.uint16)
    assert seen(tiff(tmp_path / "stack", stack))[:, 0, 0, 0].tolist() == [0, 64, 128, 191, 255]
    with tifffile.TiffWriter(tmp_path / "pyramid.tif") as file:
        file.write(stack[1], metadata=None)
        file.write(stack[2, ::2, ::2], subfiletype=1, metadata=None)
    source = as_source(tmp_path / "pyramid.tif")
    assert frames_in(source, 9).length == 1 and "several frames" not in source.remarks


def test_a_large_scene_is_thinned_as_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("fedaim.data.images.tiff.LARGE_PIXELS", 300)
    picture = np.random.default_rng(0).integers(0, 256, (50, 70, 3))
    assert (seen(tiff(tmp_path / "a", (picture * 257).astype("u2"), tile=(16, 32)))[0] == picture[::3, ::3]).all()


@given(
    st.sampled_from(["lzw", "zlib", None]),
    st.lists(st.tuples(st.integers(4, 9999), st.integers(0, 255)), max_size=4),
    st.integers(0, 99),
)
def test_a_damaged_tiff_gives_a_picture_or_our_own_error(compression, changes, cut):
    tifffile.imwrite(file := io.BytesIO(), np.arange(120, dtype=np.int16).reshape(10, 12), compression=compression)
    content = bytearray(file.getvalue())
    for place, byte in changes:
        content[place % len(content)] = byte
    try:
        found = seen(content[: len(content) - cut])
    except UnreadableImage as error:
        assert (changes or cut) and re.match("is |has |cannot be read", error.reason)
    else:
        assert changes or (not cut and np.abs(found[0, ..., 0].ravel() - np.linspace(0, 255, 120)).max() <= 1)
        assert found.ndim == 4 and found.shape[-1] == 3


@pytest.mark.parametrize(
    ("name", "length"),
    {
        "0.dcm": 1,  # its preamble starts as a NIfTI header does
        "anatomical.nii": 25,
        "example4d.nii.gz": 24,
        "example_nifti2.nii.gz": 12,
        "functional.nii": 3,
        "reoriented_anat_moved.nii": 22,
        "resampled_anat_moved.nii": 3,
        "standard.nii.gz": 5,
    }.items(),
)
def test_nibabels_samples_are_read(name, length):
    source = as_source(Path(nibabel.__file__).parent / "tests/data" / name)
    assert frames_in(source, 3).length == length and "blank" not in source.remarks


def test_a_volume_that_unpacks_too_far_is_refused_from_its_header():
    (header := nibabel.Nifti1Header()).set_data_shape((512, 512, 1200))
    header.set_data_dtype(np.uint8)
    nrrd = b"NRRD0004\ntype: uint8\ndimension: 3\nsizes: 512 512 1200\nencoding: gzip\n\n" + gzip.compress(bytes(99))
    for content in (gzip.compress(header.binaryblock + bytes(10**6)), nrrd):
        with pytest.raises(UnreadableImage, match="unpacks to over 250 MB and over 200 times its size"):
            seen(content)


def test_a_header_names_only_the_file_beside_it_and_a_change_there_is_noticed(tmp_path):
    images = write_files(tmp_path / "images", {f"{n}.png": png(10 + n) for n in range(3)})
    (tmp_path / "a.csv").write_text("image,caption\n" + "".join(f"{name},x\n" for name in [0, 1, 2, "volume.mhd"]))
    header = CONTAINERS[".mhd"](images / "x", np.arange(12, dtype=np.int16).reshape(3, 4), None)
    before = load_site(tmp_path, annotations="a.csv").digests["volume.mhd"]
    (images / "volume.raw").write_bytes(bytes(range(24)))
    assert load_site(tmp_path, annotations="a.csv").digests["volume.mhd"] != before
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(header, header.name)
    (tmp_path / "outside.raw").write_bytes(bytes(24))
    header.write_text(header.read_text().replace("volume.raw", "../outside.raw"))
    for source in (header, header.read_bytes(), archive_files(tmp_path / "a.zip")[header.name]):
        with pytest.raises(UnreadableImage, match="MetaImage header whose voxels are not in one file beside it"):
            seen(source)


def test_a_studys_views_are_one_sample_whatever_their_sizes_and_names(tmp_path):
    for name, number, side in (("b", 1, 4), ("a", 2, 6)):
        pixels = np.full((side, side), 100 * number, np.uint8)
        write_scan(tmp_path / f"study/{name}.dcm", pixels, SeriesInstanceUID=f"1.{number}", SeriesNumber=number)
    assert [frame.getpixel((0, 0))[0] for frame in frames_in(as_source(tmp_path / "study"), 9).pictures] == [100, 200]


def test_a_folder_of_series_is_one_study(tmp_path):
    for n in (1, 2, 3):
        write_files(tmp_path, {f"images/s{n}/report.txt": f"text {n}"})
        for series in (2, 10):
            write_scan(tmp_path / f"images/s{n}/se{series}/IM1", np.full((4, 4), 20 * n + series, np.uint8))
    (tmp_path / "a.csv").write_text("path,report\n" + "".join(f"s{n},text {n}\n" for n in (1, 2, 3)))
    for dataset in (load_site(tmp_path), load_site(tmp_path, annotations="a.csv")):
        assert not dataset.skipped and not dataset.unnamed
        assert {
            s.references: [f.getpixel((0, 0))[0] for f in dataset.open_frames(s.image, 9)] for s in all_samples(dataset)
        } == {(f"text {n}",): [20 * n + 2, 20 * n + 10] for n in (1, 2, 3)}
    assert seen(tmp_path / "images/s1")[:, 0, 0, 0].tolist() == [22, 30]
    (tmp_path / "images/s1/se2/IM2").symlink_to(write_scan(tmp_path / "outside", np.zeros((4, 4), np.uint8)))
    with pytest.raises(FedaimError, match="'s1' is a link that leads out"):
        load_site(tmp_path, annotations="a.csv")


@pytest.mark.parametrize("suffix", ["mp4", "avi", "mkv", "ts"])
def test_a_segment_late_in_a_video_and_a_clip_that_is_cut_already(tmp_path, suffix):
    pytest.importorskip("av")
    write_video(
        write_files(tmp_path / "images", {"a.png": png(9), "b.png": png(19)}) / f"v.{suffix}",
        [20 * (n % 11) for n in range(125)],
    )
    rows = ["a,0,1,train", "b,0,1,val", "v,0:04,4.2,test", "v,100,105,test", "v,7,8,test"]
    (tmp_path / "a.csv").write_text("video_id,start,end,split,caption\n" + "".join(f"{row},x\n" for row in rows))
    dataset, name = load_site(tmp_path, annotations="a.csv"), f"v.{suffix}#t="
    levels = [frame.getpixel((8, 8))[0] for frame in dataset.open_frames(f"{name}4,4.2", 9)]
    assert levels == pytest.approx([20, 40, 60, 80, 100], abs=6) and dataset.lengths[f"{name}100,105"] == 125
    assert dataset.images("train") == ["a.png"] and "no frames between those times" in dataset.skipped[0].reason


def test_the_check_warns_of_blank_images_and_its_sheet_shows_them_with_their_text(cli, tmp_path):
    for n in range(6):
        tiff(tmp_path / str(n), np.arange(64, dtype=np.int16).reshape(8, 8) + 1000 * (n == 4))
    (tmp_path / "a.csv").write_text("image,question,answer\n" + "".join(f"{n},<b>{n}?,no\n" for n in range(6)))
    client = '{ name = "a", task = "vqa", images = ".", annotations = "a.csv", window = [32, 64] }'
    (tmp_path / "f.toml").write_text(f'topology = "hfl"\nfeatures.backbone = "pixels"\nclients = [{client}]')
    outcome = cli("data", "check", tmp_path / "f.toml", "--preview", tmp_path / "sheet.html")
    page = (tmp_path / "sheet.html").read_text()
    assert "Nothing can be seen in 1 image (4.tif)" in outcome.err and " 0 min" not in outcome.out
    assert (
        page.count("data:image/jpeg") == 7 and "&lt;b&gt;3?" in page and page.index("&gt;4?") < page.index("Training")
    )
    assert "End it with .html" in cli("data", "check", tmp_path / "f.toml", "--preview", tmp_path / "a.csv").error
