"""The images that a command is given without annotations."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fedaim.data.containers.stored import OnDisk, Stored
from fedaim.data.images import dicom
from fedaim.data.images.checks import Checked, check_images
from fedaim.data.images.files import NOT_UTF8, is_image, is_utf8, list_files, printable
from fedaim.data.images.loading import UnreadableImage, opened
from fedaim.data.images.pictures import at_path
from fedaim.data.images.several import Several, listed_in
from fedaim.data.samples import examples
from fedaim.errors import FedaimError
from fedaim.machine.terminal import log


def usable_images(paths: Sequence[Path]) -> dict[Path, Stored]:
    """Those in files, lists and folders. Others are skipped and named, unless none would be left."""
    files = {file: at for path in paths for file, at in _samples_in(path).items()}
    stored = {str(file): at for file, at in files.items() if is_utf8(str(file))}
    checked = check_images(stored, next(iter(stored.values())).path.parent.resolve() if stored else Path())
    results = {printable(str(file)): checked.get(str(file), NOT_UTF8) for file in files}
    faults = {name: result for name, result in results.items() if isinstance(result, str)}
    if len(results) == len(faults) == 1:
        name, reason = faults.popitem()
        raise FedaimError(f"{name}: {reason}.") if reason == NOT_UTF8 else UnreadableImage(Path(name), reason)
    if len(results) == len(faults):
        listed = examples([f"{name} {reason}" for name, reason in faults.items()], separator="; ")
        raise FedaimError(f"{paths[0]}: none of the {len(faults):,} images can be used: {listed}.")
    for name, reason in faults.items():
        log.warning("Skipped %s: it %s.", name, reason)
    return {file: at for file, at in files.items() if isinstance(checked.get(str(file)), Checked)}


def _samples_in(path: Path) -> dict[Path, Stored]:
    if not os.path.lexists(path) and len(parts := listed_in(str(path), os.path.lexists)) > 1:
        return {path: Several(Path.cwd(), str(path), parts=tuple(at_path(Path(part).absolute()) for part in parts))}
    by_folder = defaultdict(list)
    for file in _images_in(path):
        by_folder[file.parent].append(file)
    series = {folder for folder, files in by_folder.items() if len(files) > 1 and is_one_series(files)}
    for folder in sorted(series):
        log.info("%s holds one DICOM series, and is taken as one sample.", folder)
    names = (file.parent if file.parent in series else file for files in by_folder.values() for file in files)
    return {name: at_path(name.absolute()) for name in sorted(set(names), key=str)}


def is_one_series(files: Sequence[Path]) -> bool:
    """A damaged slice does not make the others samples of their own."""
    found = set()
    for file in files:
        with suppress(UnreadableImage), opened(OnDisk(file)) as content:
            if not dicom.is_dicom(content.read(dicom.HEAD_LENGTH)):
                return False
            header = dicom.read_header(content)
            found.add(dicom.frame_count(header) == 1 and str(header.get("SeriesInstanceUID") or ""))
            if len(found) > 1:
                return False
    return bool(found) and all(found)


def _images_in(path: Path) -> list[Path]:
    names = {name: is_image(path, name) for name in list_files(path)} if path.is_dir() else {}
    if not (path.is_file() or any(names.values())):
        raise FedaimError(f"{path}: is neither an image nor a folder of images. Check the path.")
    if others := [printable(name) for name, is_one in names.items() if not is_one]:
        log.warning("%s: left out %d files that are not images: %s", path, len(others), examples(others, 10))
    return [path / name for name, is_one in names.items() if is_one] or [path]
