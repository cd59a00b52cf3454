import logging
import sys
import traceback
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedaim.data.images.loading import UnreadableImage, load_image
from tests.data.sites import as_image, load_site, write_scan

pydicom = pytest.importorskip("pydicom")
SAMPLES = Path(pydicom.__file__).parent / "data/test_files"
RAMP = np.arange(0, 4096, 64, dtype=np.uint16).reshape(8, 8)
MARKER = "Zzmarker"
# Why pydicom's own samples that give no picture give none.
REFUSALS = {
    "holds no image": "ExplVR_BigEndNoMeta ExplVR_LitEndNoMeta UN_sequence empty_charset_LEI no_meta_group_length "
    "priv_SQ reportsi reportsi_with_empty_number_tags rtplan rtplan_truncated rtstruct test-SR waveform_ecg",
    "header does not describe its pixels": "meta_missing_tsyntax nested_priv_SQ",
    "damaged, cut short or not as its header": "JPEG-lossy JPEG2000-embedded-sequence-delimiter MR_truncated badVR",
    "is not a JPEG": "no_meta",  # it has a stray first byte, and pydicom reads nothing from it either
}


def as_pydicom_renders(path):
    scan = pydicom.dcmread(path, force=True)
    pixels = pydicom.pixels.pixel_array(scan, index=0)
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        return pydicom.pixels.apply_color_lut(pixels, scan) / 257
    if scan.SamplesPerPixel == 3:
        return pixels / (2**scan.BitsStored - 1) * 255
    values = pydicom.pixels.apply_modality_lut(pixels, scan)
    ends = np.array([0, 255]) if values.dtype == np.uint8 and scan.BitsStored == 8 else values
    if scan.get("WindowWidth"):
        ends = np.array([-1e9, 1e9])
    values, ends = (pydicom.pixels.apply_voi_lut(array, scan).astype(float) for array in (values, ends))
    grey = 255 * (values - ends.min()) / (np.ptp(ends) or 1)
    return (255 - grey if scan.PhotometricInterpretation == "MONOCHROME1" else grey)[..., None]


def grey(path):
    return np.asarray(load_image(path))[..., 0].astype(int)


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.dcm")), ids=lambda path: path.stem)
def test_pydicoms_samples_match_its_rendering_or_are_refused_truly(path):
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = as_pydicom_renders(path)
    except Exception:
        reason = next((reason for reason, names in REFUSALS.items() if path.stem in names.split()), "DICOM")
        with pytest.raises(UnreadableImage, match=reason):
            load_image(path)
    else:
        assert np.abs(np.asarray(load_image(path)) - expected).max() <= 1


@given(
    st.sampled_from(["LINEAR", "LINEAR_EXACT", "SIGMOID"]),
    st.sampled_from(["MONOCHROME1", "MONOCHROME2"]),
    st.sampled_from([0.5, 1, 2]),
    st.integers(-1024, 0),
    st.integers(-500, 3000),
    st.integers(1, 4000),
)
def test_any_rescaling_and_window_is_as_pydicoms(tmp_path, function, photometric, slope, intercept, centre, width):
    tags = {"RescaleSlope": slope, "RescaleIntercept": intercept, "VOILUTFunction": function}
    path = write_scan(tmp_path / "scan", RAMP, photometric, WindowCenter=[centre, 9], WindowWidth=[width, 9], **tags)
    assert np.abs(np.asarray(load_image(path)) - as_pydicom_renders(path)).max() <= 1


def test_a_window_in_hounsfield_units_directly_or_in_a_functional_group(tmp_path):
    air_tissue_bone = np.array([[24, 1064, 2024]], dtype=np.uint16)
    rescaling, window, group = pydicom.Dataset(), pydicom.Dataset(), pydicom.Dataset()
    rescaling.RescaleSlope, rescaling.RescaleIntercept, window.WindowCenter, window.WindowWidth = 1, -1024, 40, 400
    group.PixelValueTransformationSequence, group.FrameVOILUTSequence = [rescaling], [window]
    plain = {element.keyword: element.value for element in (*rescaling, *window)}
    for tags in (plain, {"SharedFunctionalGroupsSequence": [group]}):
        assert grey(write_scan(tmp_path / "ct", air_tissue_bone, **tags)).tolist() == [[0, 128, 255]]


def test_a_table_of_values_is_preferred_to_a_window(tmp_path):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [3, 10, 8])
    table.add_new("LUTData", "US", [20, 90, 200])
    pixels = np.array([[0, 11, 12, 266]], dtype=np.uint16)
    path = write_scan(tmp_path / "xray", pixels, VOILUTSequence=[table], WindowCenter=0, WindowWidth=9)
    assert grey(path).tolist() == [[20, 90, 200, 200]]


def test_a_file_without_preamble_or_meta_information(tmp_path):
    scan = pydicom.dcmread(write_scan(tmp_path / "whole", RAMP))
    del scan.file_meta
    scan.preamble = None
    scan.save_as(tmp_path / "bare", implicit_vr=True)
    assert (grey(tmp_path / "bare") == grey(tmp_path / "whole")).all()


@pytest.fixture
def hospital(tmp_path):
    names = ["IM0001", "1.2.840.99.2", "three.DCM", "series/4"]
    for i, name in enumerate(names):
        tags = {"PatientName": MARKER, "ImageComments": MARKER, "BurnedInAnnotation": "YES" if i == 0 else "NO"}
        write_scan(tmp_path / "images" / name, np.roll(RAMP, i), **tags)
    (tmp_path / "images/DICOMDIR").write_bytes(bytes(128) + b"DICM")
    (tmp_path / "q.csv").write_text("image,question,answer\n" + "".join(f"{name},Q?,no\n" for name in names))
    return tmp_path


def test_a_hospitals_folder_and_its_burned_in_text(cli, hospital, finished_run):
    assert cli("init", hospital, "--out", hospital / "f.toml").code == 0
    checked = cli("data", "check", hospital / "f.toml", "--set", "features.backbone=pixels", "--json")
    (found,) = checked.json["clients"].values()
    assert sum(split["images"] for split in found["splits"].values()) == 4 and not found["skipped"]
    asked = cli("ask", finished_run / "clients/site-c", hospital / "images", "What is it?", "--json")
    assert len(asked.json) == 4
    for outcome in (checked, asked):
        assert "Text is burned into 1 image (" in outcome.err and MARKER not in outcome.out + outcome.err
    assert not load_image(hospital / "images/IM0001").info


def test_without_the_extra_the_message_names_it(hospital, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(Exception, match=r"4 of 4 .* is DICOM, which needs an extra: pip install 'fedaim\[dicom\]'"):
        load_site(hospital, "vqa", annotations="q.csv")


@pytest.mark.parametrize("value", [b"MONOCHROME2 ", b"123456789012", b"1.2.840.10008.1.2.1\0", b"40.123456789"])
def test_no_tags_value_reaches_an_error_a_warning_or_the_log(tmp_path, caplog, value):
    path = write_scan(tmp_path / "scan", RAMP, NumberOfFrames="1", WindowWidth=9, WindowCenter="40.123456789")
    content = path.read_bytes().replace(b"IS\2\x001 ", b"IS\x0c\x00123456789012" if value.isdigit() else b"IS\2\x001 ")
    assert value in content
    path.write_bytes(content.replace(value, MARKER.encode().ljust(len(value))))
    with caplog.at_level(logging.DEBUG), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        with pytest.raises(UnreadableImage, match="DICOM") as refusal:
            load_image(path)
    said = [*traceback.format_exception(refusal.value), caplog.text, *(str(warning.message) for warning in warned)]
    assert MARKER not in "".join(said)


@given(st.lists(st.tuples(st.integers(128, 10_000), st.integers(0, 255)), max_size=4), st.integers(0, 200))
def test_damage_anywhere_gives_a_picture_or_our_own_error(tmp_path, changes, cut):
    content = bytearray(write_scan(tmp_path / "scan", RAMP, WindowCenter=9, WindowWidth=9).read_bytes())
    for place, byte in changes:
        content[place % len(content)] = byte
    try:
        assert as_image(content[: len(content) - cut]).mode == "RGB"
    except UnreadableImage as error:
        assert "DICOM" in error.reason


def test_a_deflated_file_that_grows_too_large_is_refused(tmp_path):
    scan = pydicom.dcmread(SAMPLES / "image_dfl.dcm")
    header = (SAMPLES / "image_dfl.dcm").read_bytes()[: 144 + scan.file_meta.FileMetaInformationGroupLength]
    deflater = zlib.compressobj(wbits=-zlib.MAX_WBITS)
    block = deflater.compress(bytes(2**20)) + deflater.flush(zlib.Z_FULL_FLUSH)
    (tmp_path / "bomb").write_bytes(header + block * 5000)
    with pytest.raises(UnreadableImage, match="unpacks to over 250 MB"):
        load_image(tmp_path / "bomb")
