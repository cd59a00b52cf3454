"""Decodes and hashes each image once, before any long work starts."""

import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from PIL.Image import Image

from fedaim.data.containers.remembered import Remembered, has_settled
from fedaim.data.containers.stored import Stored, stamp, why
from fedaim.data.images import decoding
from fedaim.data.images.decoding import BLANK, ORDINARY, Wanted, is_blank
from fedaim.data.images.frames import digests_of, read_frames, voxel_file_of
from fedaim.data.images.loading import UnreadableImage
from fedaim.data.images.several import Several
from fedaim.data.samples import examples
from fedaim.errors import FedaimError
from fedaim.machine.terminal import in_batches
from fedaim.settings.view import DEFAULT_VIEW, View

_THREADS = 4
_WARNINGS = {
    decoding.BURNED_IN_TEXT: "Text is burned into {} ({}). It may name a patient, and shows in any picture of it.",
    decoding.SEVERAL_FRAMES: "Only the first frame is used of {} with several ({}).",
    decoding.FIRST_VOLUME: "Only the first volume is used of {} with several, such as times or echoes ({}).",
    decoding.REPEATED_SLICE: "A slice is there twice in {} ({}). The earlier is used.",
    decoding.NO_ORIENTATION: "No orientation is stated in {} ({}). Left and right may be swapped.",
    decoding.MORE_BANDS: "There are more bands than can be shown in {} ({}). The first three are used, or the first of "
    "two. `bands` picks others, as in bands = [4, 3, 2].",
    decoding.CT_WITHOUT_WINDOW: "No window is stated for what looks like CT in {} ({}), so all from air to bone is "
    'shown. For more contrast set `window`, as in window = "soft tissue" or "lung".',
    decoding.FOLDER_OF_FRAMES: "A folder's pictures are taken as frames, in the order of their names, for {} ({}).",
    BLANK: "Nothing can be seen in {} ({}): they come out blank. Check the files, `window` and `bands`.",
}
T = TypeVar("T")
U = TypeVar("U")


class Checked(NamedTuple):
    digest: str  # SHA-256 of the file, in hex
    remarks: list[str]
    length: int  # in frames
    files: list[str]  # the digest of each, if there are several


def check_images(images: Mapping[str, Stored], home: Path, view: View = DEFAULT_VIEW) -> dict[str, Checked | str]:
    """For each image what was found, or why it cannot be used. Good ones are remembered under `home`."""
    remembered, mark = Remembered(home, "seen"), f"\0{view.mark}"
    results: dict[str, Checked | str] = {}
    stamps = {}
    for name, stored in images.items():
        try:
            now = _stamp(stored)
        except (OSError, UnreadableImage) as error:
            results[name] = error.reason if isinstance(error, UnreadableImage) else f"cannot be read ({why(error)})"
            continue
        if known := remembered.recall(_key(stored), now) or remembered.recall(_key(stored) + mark, now):
            results[name] = Checked(*known)
        else:
            stamps[name] = now if has_settled(now) else None
    fresh = sorted(stamps, key=lambda name: stored_order(images[name]))
    try:
        with ThreadPoolExecutor(_THREADS) as threads:
            checked = map_ahead(
                threads, partial(_check, view=view), (images[name].fetched() for name in fresh), _THREADS
            )
            for batch in in_batches(fresh, 32, "Checking images"):
                for name, result in zip(batch, checked, strict=False):
                    results[name] = result
                    if isinstance(result, Checked) and (settled := stamps[name]):
                        remembered.keep(_key(images[name]) + mark * (ORDINARY not in result.remarks), settled, result)
    finally:
        remembered.save()
    return {name: results[name] for name in images}


def load_checked(stored: Stored, digest: str, wanted: Wanted) -> list[Image]:
    """Features are filed under the digest, so those of a file that has changed since would be wrong for ever."""
    if digests_of(stored)[0] != digest:
        raise FedaimError(f"{stored.label}: has changed since it was checked. Start again.")
    return read_frames(stored, wanted).pictures


def warnings_on(results: Mapping[str, Checked | str]) -> list[str]:
    return warnings_for([(name, result.remarks) for name, result in results.items() if isinstance(result, Checked)])


def warnings_for(remarks: Sequence[tuple[str, Collection[str]]]) -> list[str]:
    """From each image's name and the remarks on it."""
    found = []
    for remark, warning in _WARNINGS.items():
        if names := [name for name, own in remarks if remark in own]:
            found.append(warning.format(f"{len(names):,} image{'s' * (len(names) > 1)}", examples(names)))
    return found


def stored_order(stored: Stored) -> tuple[str, int]:
    """A compressed tar archive or a Parquet file is quick to read only forwards."""
    return str(stored.path), stored.position


def map_ahead(pool: Executor, work: Callable[[T], U], items: Iterable[T], ahead: int) -> Iterator[U]:
    """Like `pool.map`, which would take all the items into memory at once."""
    running: deque[Future[U]] = deque()
    for item in items:
        running.append(pool.submit(work, item))
        if len(running) > ahead:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


def _key(stored: Stored) -> str:
    return f"{stored.path}\0{stored.member}"


def _stamp(stored: Stored) -> tuple[int, int, int, int]:
    """For several files: their size, a sum over all their stamps and names, and the latest times."""
    if isinstance(stored, Several):
        parts, stamps = stored.parts, list(map(_stamp, stored.parts))
    elif voxels := voxel_file_of(stored):
        parts, stamps = (stored,), [stamp(stored.path), stamp(voxels)]
    else:
        return stamp(stored.path)
    sizes, _, written, changed = zip(*stamps, strict=True)
    return sum(sizes), zlib.crc32(ascii([stamps, list(map(_key, parts))]).encode()), max(written), max(changed)


def _check(stored: Stored, view: View) -> Checked | str:
    try:
        frames = read_frames(stored, Wanted(most=3, side=64, checks_all=True, view=view))
        digest, files = digests_of(stored)
        return Checked(digest, sorted({*frames.remarks, *[BLANK] * is_blank(frames.pictures)}), frames.length, files)
    except UnreadableImage as error:
        return error.reason
