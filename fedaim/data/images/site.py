"""The images that one site's annotations name: where each is, and whether it can be used."""

from collections.abc import Iterable
from pathlib import Path

from fedaim.data.containers.stored import OnDisk
from fedaim.data.images.checks import Checked, check_images
from fedaim.data.images.decoding import NEWLY_READABLE
from fedaim.data.images.folder import ImageFolder
from fedaim.data.samples import Sample


class SiteImages:
    def __init__(self, folder: ImageFolder, as_first_release: bool) -> None:
        self._folder, self._as_first_release = folder, as_first_release
        self.found: dict[str, str] = {}  # an image as written > its name in the folder
        self.missing: dict[str, str] = {}  # > why it has none
        self.checked: dict[str, Checked | str] = {}  # by name in the folder; a text says why it cannot be used

    def locate(self, names_by_file: Iterable[tuple[Path, Iterable[str]]]) -> None:
        self.found, self.missing = self._folder.locate_all(names_by_file)

    def name_of(self, written: str) -> str:
        return self.found.get(written, written)

    def check(self, samples: Iterable[Sample]) -> None:
        """No image is checked twice."""
        new = [image for image in dict.fromkeys(sample.image for sample in samples) if image not in self.checked]
        root, packed = self._folder.root, self._folder.packed.places
        stored = {image: packed.get(image) or OnDisk(root / image) for image in new if image not in self.missing}
        results = check_images(stored, root) if stored else {}
        for image in new:
            result = results.get(image) or self.missing[image]
            if self._as_first_release and isinstance(result, Checked) and NEWLY_READABLE in result.remarks:
                result = "could not be read when this run began"
            self.checked[image] = result

    def is_usable(self, sample: Sample) -> bool:
        return isinstance(self.checked[sample.image], Checked)

    def digests(self) -> dict[str, str]:
        return {image: result.digest for image, result in self.checked.items() if isinstance(result, Checked)}

    def faults(self) -> dict[str, str]:
        return {image: result for image, result in self.checked.items() if isinstance(result, str)}
