"""Writes and loads small sites."""

import io
import tarfile
import zipfile

from PIL import Image

from fedaim.data.dataset import load_dataset
from fedaim.data.images.pictures import as_source, frames_in
from fedaim.settings.base import SPLITS
from fedaim.settings.data import DataSettings
from fedaim.settings.file import check_settings


def load_site(folder, task="captioning", history=None, **settings):
    given = {"task": task, "images": "images", **settings}
    return load_dataset(check_settings(DataSettings, given, "test", folder), history)


def all_samples(dataset):
    return [sample for split in SPLITS for sample in dataset.splits[split]]


def png(number):
    """A picture that tells its number."""
    content = io.BytesIO()
    Image.new("RGB", (4, 4), (number % 256, number // 256, 0)).save(content, "PNG")
    return content.getvalue()


def number_of(dataset, sample):
    red, green, _ = dataset.open_frames(sample.image)[0].getpixel((0, 0))
    return red + 256 * green


def write_files(path, files):
    """As a folder, or as the archive that the suffix names."""
    files = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    elif ".tar" in path.name:
        with tarfile.open(path, "w:" + path.name.partition(".tar")[2][1:]) as archive:
            for name, content in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    else:
        for name, content in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(content)
    return path


def write_scan(path, pixels, photometric="MONOCHROME2", **tags):
    import pydicom

    scan = pydicom.Dataset()
    scan.SOPClassUID, scan.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, "1.2.3"
    scan.set_pixel_data(pixels, photometric, 8 * pixels.itemsize, generate_instance_uid=False)
    scan.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    scan.save_as(path, enforce_file_format=True)
    return path


def as_image(picture):
    return frames_in(as_source(picture), 1).pictures[0]
