"""A run stores its samples, so that it can go on in a release that would read the same files otherwise."""

import hashlib
from pathlib import Path

from pydantic import BaseModel

from fedaim.data.annotations.patterns import expanded
from fedaim.data.images.files import has_image_suffix, list_files
from fedaim.data.samples import Dataset, Sample
from fedaim.settings.base import SPLITS, Split
from fedaim.settings.data import DataSettings
from fedaim.settings.view import View
from fedaim.storage.files import write_atomically
from fedaim.storage.formats import SAMPLES

LARGEST_HASHED = 100_000_000  # bytes. A larger file holds images, and counts by its size
_SOURCES = ("annotations", *SPLITS)


class StoredSamples(BaseModel):
    format: int = SAMPLES.version
    sources: str
    view: View
    splits: dict[Split, list[Sample]]
    also: dict[Split, list[Sample]]


def store_samples(path: Path, dataset: Dataset) -> None:
    if dataset.settings and not path.exists():
        stored = StoredSamples.model_construct(
            sources=_sources_id(dataset.settings), view=dataset.view, splits=dataset.splits, also=dataset.also
        )
        write_atomically(path, stored.model_dump_json(exclude={"splits": {"__all__": {"__all__": {"report"}}}}))


def stored_samples(path: Path, settings: DataSettings) -> StoredSamples | None:
    """None if there are none, or if the settings or the files of texts have changed since."""
    stored = SAMPLES.read_as(StoredSamples, path) if path.exists() else None
    return stored if stored and stored.sources == _sources_id(settings) else None


def _sources_id(settings: DataSettings) -> str:
    """It does not change when the files move, or when settings gain keys."""
    named = [
        path for table in filter(None, (settings, settings.also)) for key in _SOURCES for path in getattr(table, key)
    ]
    named = [*(named or [settings.images]), *settings.boxes, *filter(None, [settings.exclude])]
    places = {"images", "boxes", "exclude", "findings", *_SOURCES}
    left_out = dict.fromkeys(places, True) | {"also": set(_SOURCES)}
    own = DataSettings.model_construct(**{key: getattr(settings, key) for key in DataSettings.model_fields})
    digest = hashlib.sha256(own.model_dump_json(exclude=left_out, exclude_defaults=True).encode())
    for source in expanded(named):
        files = [source / name for name in list_files(source)] if source.is_dir() else [source]
        for file in filter(Path.is_file, files):
            is_text = not has_image_suffix(file.name) and file.stat().st_size <= LARGEST_HASHED
            digest.update(file.read_bytes() if is_text else str(file.stat().st_size).encode())
    return digest.hexdigest()
