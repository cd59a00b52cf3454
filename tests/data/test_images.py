import numpy as np
import pytest
from PIL import Image

from fedaim.data.images import UnreadableImage, load_image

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
    grey[0, 0] = 2**bits - 1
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
