"""The images that a command is given without annotations."""

from collections.abc import Sequence
from pathlib import Path

from fedaim.data.containers.stored import OnDisk
from fedaim.data.images.checks import Checked, check_images, warnings_on
from fedaim.data.images.files import NOT_UTF8, is_image, is_utf8, list_files, printable
from fedaim.data.images.loading import UnreadableImage
from fedaim.data.samples import examples
from fedaim.errors import FedaimError
from fedaim.machine.terminal import log


def usable_images(paths: Sequence[Path]) -> list[Path]:
    """Those in files and folders. Others are skipped and named, unless none would be left."""
    files = [file for path in paths for file in _images_in(path)]
    stored = {str(file): OnDisk(file.absolute()) for file in files if is_utf8(str(file))}
    checked = check_images(stored, (paths[0] if paths[0].is_dir() else paths[0].parent).resolve())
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
    for warning in warnings_on(checked):
        log.warning("%s", warning)
    return [file for file in files if isinstance(checked.get(str(file)), Checked)]


def _images_in(path: Path) -> list[Path]:
    names = {name: is_image(path, name) for name in list_files(path)} if path.is_dir() else {}
    if not (path.is_file() or any(names.values())):
        raise FedaimError(f"{path}: is neither an image nor a folder of images. Check the path.")
    if others := [printable(name) for name, is_one in names.items() if not is_one]:
        log.warning("%s: left out %d files that are not images: %s", path, len(others), examples(others, 10))
    return [path / name for name, is_one in names.items() if is_one] or [path]
