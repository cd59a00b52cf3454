"""The images that one site's annotations name: where each is, and whether it can be used."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from fedaim.data.images.checks import Checked, check_images
from fedaim.data.images.files import VIDEO_SUFFIXES, has_image_suffix
from fedaim.data.images.folder import ImageFolder
from fedaim.data.images.several import JOIN, apart_from_span
from fedaim.data.samples import Sample
from fedaim.settings.view import DEFAULT_VIEW, View


class SiteImages:
    def __init__(self, folder: ImageFolder, view: View = DEFAULT_VIEW) -> None:
        self._folder, self.view = folder, view
        self.found: dict[str, str] = {}  # an image as written > its name in the folder
        self.missing: dict[str, str] = {}  # > why it has none
        self.checked: dict[str, Checked | str] = {}  # by name in the folder; a text says why it cannot be used

    def locate(self, names_by_file: Iterable[tuple[Path, Iterable[str]]]) -> None:
        by_file = [(file, {name: self._folder.listed_in(name) for name in names}) for file, names in names_by_file]
        found, missing = self._folder.locate_all((file, chain(*lists.values())) for file, lists in by_file)
        for written, parts in (item for _, lists in by_file for item in lists.items()):
            if (lost := next((part for part in parts if part in missing), None)) is None:
                self.found[written] = self._with_span(JOIN.join(found[part] for part in parts), written)
            else:
                self.missing[written] = missing[lost] if len(parts) == 1 else f"has {lost}, which {missing[lost]}"

    def _with_span(self, name: str, written: str) -> str:
        """A start and an end mean nothing for a name that has turned out to be a picture's."""
        bare, span = apart_from_span(written)
        is_picture = has_image_suffix(name) and not name.lower().endswith(VIDEO_SUFFIXES)
        return name + written.removeprefix(bare) if span and not is_picture else name

    def files_named(self) -> set[str]:
        parts = (part for name in self.found.values() for part in (name, *apart_from_span(name)[0].split(JOIN)))
        return {file for part in parts for file in self._folder.files_of(part)}

    def name_of(self, written: str) -> str:
        return self.found.get(written, written)

    def check(self, samples: Iterable[Sample]) -> None:
        """No image is checked twice."""
        new = [image for image in dict.fromkeys(sample.image for sample in samples) if image not in self.checked]
        stored = {image: self._folder.stored(image) for image in new if image not in self.missing}
        results = check_images(stored, self._folder.root, self.view) if stored else {}
        for image in new:
            self.checked[image] = results.get(image) or self.missing[image]

    def is_usable(self, sample: Sample) -> bool:
        return isinstance(self.checked[sample.image], Checked)

    def remarked(self, remark: str) -> set[str]:
        return {image for image, one in self.checked.items() if isinstance(one, Checked) and remark in one.remarks}

    def faults(self) -> dict[str, str]:
        return {image: result for image, result in self.checked.items() if isinstance(result, str)}
