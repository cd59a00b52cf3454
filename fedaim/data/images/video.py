"""Frames of a video file or of a part of one, through PyAV."""

from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from PIL import Image

from fedaim.data.images.decoding import LARGE_PIXELS, VIEWED, Frames, Refused, Wanted
from fedaim.data.limits import MAX_FRAMES

Span = tuple[float, float]  # seconds from the video's start
WHOLE = (0.0, float("inf"))
_PICTURE_BRANDS = (b"avif", b"avis", b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_MARKS = {
    b"\x1a\x45\xdf\xa3": "matroska",
    b"\0\0\1\xba": "mpeg",
    b"OggS": "ogg",
    b"FLV\1": "flv",
    b"\x30\x26\xb2\x75": "asf",
}
_TICK = 0.001  # seconds; some containers round times to this
_LEAD = 2.0  # seconds that are read around a part, since frames are not stored in the order in which they show


def container_of(head: bytes) -> str | None:
    """FFmpeg's name for it. Left to choose, FFmpeg would also follow playlists to other files and addresses."""
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide") and not any(brand in head[8:40] for brand in _PICTURE_BRANDS):
        return "mov"
    if head[:4] == b"RIFF":
        return "avi" if head[8:12] == b"AVI " else None
    return "mpegts" if head[:2] == b"G@" and head[188:189] == b"G" else _MARKS.get(head[:4])


def read(file: IO[bytes], container: str, wanted: Wanted, span: Span = WHOLE) -> Frames:
    try:
        import av
    except ImportError:
        raise Refused("is a video, which needs an extra: pip install 'fedaim[video]'") from None
    try:
        span = WHOLE if _is_cut_to(file, container, span) else span
        expected, end = _packet_times(file, container, span, may_be_cut=wanted.view.is_earlier and container != "mov")
        places = _places(expected, end, wanted)
        pictures, times = _decode(file, container, wanted, span, places)
        if (right := _places(times, end, wanted)) != places:  # a packet need not be a frame
            pictures, times = _decode(file, container, wanted, span, right)
    except av.FFmpegError:
        raise Refused("is a video that is damaged or cut short") from None
    if not times:
        raise Refused("is a video with no frames" + ("" if span == WHOLE else " between those times, in seconds"))
    return Frames(pictures, len(times), [VIEWED])


def _is_cut_to(file: IO[bytes], container: str, span: Span) -> bool:
    """Sets of clips often keep the times that each had in the longer video that it was cut from."""
    if span == WHOLE:
        return False
    with _open(file, container, WHOLE) as video:
        length = (video.duration or 0) / 10**6
    return span[1] > length + 1 and abs(span[1] - span[0] - length) <= min(1.5, 0.2 * length)


def _places(times: list[float], end: float, wanted: Wanted) -> list[int]:
    return wanted.of(len(times)) if wanted.view.is_earlier else wanted.in_time(times, end)


def _open(file: IO[bytes], container: str, span: Span) -> Any:
    import av

    file.seek(0)
    video = av.open(file, "r", format=container, metadata_errors="ignore")
    # The other containers have no index, and a seek in them may land after the frame that is needed.
    if span[0] > _LEAD and video.streams.video and container in ("mov", "matroska", "avi"):
        video.seek(int((span[0] - _LEAD) * av.time_base))
    return video


def _seconds(stream: Any, stamp: int) -> float:
    return float((stamp - (stream.start_time or 0)) * stream.time_base)


def _packet_times(file: IO[bytes], container: str, span: Span, may_be_cut: bool) -> tuple[list[float], float]:
    """When each frame should start and the last should end, found without decoding any."""
    with _open(file, container, span) as video:
        if not video.streams.video:
            raise Refused("is a video with no frames")
        stream, times, end, reached = video.streams.video[0], list[float](), 0.0, 0.0
        if stream.width * stream.height > LARGE_PIXELS:
            raise Refused(f"has frames of over {LARGE_PIXELS // 10**6} million pixels")
        for packet in video.demux():
            if (stamp := packet.dts if packet.pts is None else packet.pts) is None:
                continue
            reached = max(reached, float((stamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream is not stream or not packet.size or packet.is_discard:  # as an edit list trims it
                continue
            if (time := _seconds(stream, stamp)) > span[1] + _LEAD:
                break
            if span[0] <= time + _TICK < span[1]:
                times.append(time)
                end = max(end, _seconds(stream, stamp + (packet.duration or 0)))
            if len(times) > MAX_FRAMES:
                raise Refused(f"has over {MAX_FRAMES:,} frames")
        else:
            if not may_be_cut and reached < span[1]:
                _check_whole(video, container, reached)
        return sorted(times), min(end, span[1])


def _check_whole(video: Any, container: str, reached: float) -> None:
    stream = video.streams.video[0]
    if container == "mov":  # its index lists each frame's place in the file
        is_cut = any(entry.pos + entry.size > video.size for entry in stream.index_entries)
        stated = (video.duration or 0) / 10**6
    else:
        stated = float(stream.frames * stream.time_base) if container == "avi" else (video.duration or 0) / 10**6
        is_cut = container in ("avi", "matroska", "flv") and stated - reached > 1.5 / float(stream.guessed_rate or 1)
    if is_cut:
        raise Refused(f"is a video that is cut short: it has {reached:.1f} of its {stated:.1f} seconds")


def _decode(
    file: IO[bytes], container: str, wanted: Wanted, span: Span, places: list[int]
) -> tuple[list[Image.Image], list[float]]:
    pictures, times = [], list[float]()
    with _open(file, container, span) as video:
        for frame, time in _frames(video, span):
            if repeats := places.count(len(times)):
                pictures += [wanted.shrunk(_upright(frame, wanted))] * repeats
            times.append(time)
            if len(times) > MAX_FRAMES:
                raise Refused(f"has over {MAX_FRAMES:,} frames")
    return pictures, times


def _frames(video: Any, span: Span) -> Iterator[tuple[Any, float]]:
    stream, time = video.streams.video[0], 0.0
    stream.codec_context.options = {"max_pixels": str(2 * LARGE_PIXELS)}
    for frame in video.decode(stream):
        # AVI stores the order of decoding alone.
        stamp = frame.dts if video.format.name == "avi" else frame.pts
        time = time + 1 / float(stream.guessed_rate or 25) if stamp is None else _seconds(stream, stamp)
        if time + _TICK >= span[1]:
            return
        if time + _TICK >= span[0] or span == WHOLE:
            yield frame, time


def _upright(frame: Any, wanted: Wanted) -> Image.Image:
    """A display matrix turns a frame, and mirrors it first if its determinant is negative."""
    picture, matrix = frame.to_image(), frame.side_data.get("DISPLAYMATRIX")
    if matrix is not None and not wanted.view.is_earlier:
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if a * d < b * c:
            picture = picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return picture.rotate(frame.rotation, expand=True)
