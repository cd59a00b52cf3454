import io
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import fedaim
from fedaim import FedaimError
from fedaim.data.images.loading import UnreadableImage, load_image
from tests.data.sites import as_image

RED = (200, 30, 30)


def centre(path):
    image = load_image(path)
    assert image.mode == "RGB"
    return pytest.approx(image.getpixel((image.width // 2, image.height // 2)), abs=3)


@pytest.mark.parametrize(
    ("image", "file_format", "colour"),
    [
        (Image.new("L", (8, 8), 90), "JPEG", (90, 90, 90)),
        (Image.new("RGB", (8, 8), RED), "PNG", RED),
        (Image.new("RGB", (8, 8), RED).convert("CMYK"), "JPEG", RED),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 128)), "PNG", (127, 127, 127)),
        (Image.new("RGB", (8, 8), RED).quantize(), "GIF", RED),
    ],
)
def test_colours_whatever_the_mode_and_name(tmp_path, image, file_format, colour):
    image.save(tmp_path / "photo.JPG", file_format)
    assert colour == centre(tmp_path / "photo.JPG")


@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("bits", [16, 12])
def test_deep_greyscale_does_not_come_out_white(tmp_path, file_format, bits):
    grey = np.full((8, 8), 2 ** (bits - 1), dtype=np.uint16)
    grey[0, :2] = 0, 2**bits - 1
    Image.fromarray(grey).save(tmp_path / "scan", file_format)
    assert centre(tmp_path / "scan") == (128, 128, 128)


def test_exif_rotation_is_applied(tmp_path):
    image, exif = Image.new("RGB", (32, 16), "white"), Image.Exif()
    image.paste("black", (0, 0, 16, 16))
    exif[0x0112] = 6  # turn clockwise, which takes the left half to the top
    image.save(tmp_path / "phone.jpg", exif=exif)
    upright = load_image(tmp_path / "phone.jpg")
    assert upright.size == (16, 32) and upright.getpixel((8, 4))[0] < 10 < 245 < upright.getpixel((8, 28))[0]


def test_a_truncated_file_and_a_renamed_one_are_named(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:900])
    Image.new("L", (4, 4)).save(tmp_path / "postscript.jpg", "EPS")
    with pytest.raises(UnreadableImage, match=r"cut\.jpg.*truncated"):
        load_image(tmp_path / "cut.jpg")
    with pytest.raises(UnreadableImage, match=r"postscript\.jpg: is not a JPEG"):
        load_image(tmp_path / "postscript.jpg")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
def test_strips_give_what_the_whole_image_would(tmp_path, monkeypatch, orientation, file_format):
    monkeypatch.setattr("fedaim.data.images.upright._STRIP_PIXELS", 100)
    image, exif = Image.fromarray(np.random.default_rng(0).integers(0, 256, (31, 47, 3), np.uint8)), Image.Exif()
    exif[0x0112] = orientation
    image.save(tmp_path / "photo", file_format, exif=exif)
    with (tmp_path / "photo").open("rb") as file:
        assert (
            load_image(tmp_path / "photo", 10).tobytes()
            == ImageOps.exif_transpose(Image.open(file)).reduce(3).tobytes()
        )


@given(
    st.sampled_from(["JPEG", "PNG", "WEBP"]), st.lists(st.tuples(st.integers(6, 99), st.integers(0, 255)), max_size=5)
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_exif_never_costs_the_picture(file_format, changes):
    exif, content = Image.Exif(), io.BytesIO()
    exif.update({0x0112: 6, 0x011A: 72.0, 0x0128: 2, 0x010F: "A maker of phones"})
    damaged = bytearray(exif.tobytes())
    for place, byte in changes:
        damaged[place % len(damaged)] = byte
    Image.new("RGB", (8, 4)).save(content, file_format, exif=bytes(damaged))
    assert sorted(as_image(content.getvalue()).size) == [4, 8]


def test_heic_is_turned_once_and_its_extra_is_named(tmp_path, monkeypatch):
    pillow_heif, exif = pytest.importorskip("pillow_heif"), Image.Exif()
    exif[0x0112] = 6
    image = Image.new("RGB", (128, 64), "white")
    image.paste("black", (0, 0, 64, 64))
    pillow_heif.from_bytes("RGB", image.size, image.tobytes()).save(tmp_path / "IMG.HEIC", exif=exif.tobytes())
    upright = load_image(tmp_path / "IMG.HEIC")
    assert upright.size == (64, 128) and upright.getpixel((9, 9))[0] < 10 < 245 < upright.getpixel((9, 120))[0]
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnreadableImage, match=r"IMG\.HEIC: is HEIC, .* 'fedaim\[heic\]'"):
        load_image(tmp_path / "IMG.HEIC")


def test_the_api_takes_bytes_open_files_and_arrays(federation, finished_run):
    model, path = fedaim.load_model(finished_run / "clients/site-c"), federation.parent / "site-c/images/scene_0001.png"
    array, questions = np.asarray(load_image(path)), ["What colour is it?"]
    with path.open("rb") as file:
        pictures = [path.read_bytes(), file, io.BytesIO(path.read_bytes()), array, array / 255, array.astype(int)]
        assert [model.ask_all([p], questions) for p in pictures] == [model.ask_all([path], questions)] * 6
    with pytest.raises(FedaimError, match="Put it in a list"):
        model.ask_all(array, questions)


@pytest.mark.parametrize(
    ("picture", "message"),
    [
        (np.zeros((3, 8, 8)), r"shape \(3, 8, 8\)"),
        (np.full((8, 8, 3), -1.0), "from 0 up"),
        (np.full((8, 8), np.nan), "finite"),
        (np.full((8, 8, 3), 300), "above 255"),
        (io.StringIO("text"), "mode 'rb'"),
        (b"text", "is not a JPEG"),
        (None, "Give an image as"),
    ],
)
def test_what_is_no_picture_is_explained(picture, message):
    with pytest.raises(FedaimError, match=message):
        as_image(picture)
