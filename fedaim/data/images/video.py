"""Frames of a video file, through PyAV."""

from typing import IO, Any

from PIL.Image import Image

from fedaim.data.images.decoding import LARGE_PIXELS, Frames, Refused, Wanted
from fedaim.data.limits import MAX_FRAMES

_PICTURE_BRANDS = (b"avif", b"avis", b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def container_of(head: bytes) -> str | None:
    """FFmpeg's name for it. Left to choose, FFmpeg would also follow playlists to other files and addresses."""
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide") and not any(brand in head[8:40] for brand in _PICTURE_BRANDS):
        return "mov"
    if head[:4] == b"RIFF":
        return "avi" if head[8:12] == b"AVI " else None
    return {b"\x1a\x45\xdf\xa3": "matroska", b"\0\0\1\xba": "mpeg", b"OggS": "ogg"}.get(head[:4])


def read(file: IO[bytes], container: str, wanted: Wanted) -> Frames:
    try:
        import av
    except ImportError:
        raise Refused("is a video, which needs an extra: pip install 'fedaim[video]'") from None
    try:
        expected = _count_packets(file, container)
        pictures, count = _decode(file, container, wanted, expected)
        if count != expected:  # a packet need not be a frame
            pictures, count = _decode(file, container, wanted, count)
    except av.FFmpegError:
        raise Refused("is a video that is damaged or cut short") from None
    if not count:
        raise Refused("is a video with no frames")
    return Frames(pictures, count, [])


def _open(file: IO[bytes], container: str) -> Any:
    import av

    file.seek(0)
    return av.open(file, "r", format=container, metadata_errors="ignore")


def _count_packets(file: IO[bytes], container: str) -> int:
    with _open(file, container) as video:
        if not video.streams.video:
            raise Refused("is a video with no frames")
        stream, count = video.streams.video[0], 0
        if stream.width * stream.height > LARGE_PIXELS:
            raise Refused(f"has frames of over {LARGE_PIXELS // 10**6} million pixels")
        for packet in video.demux(stream):
            if (count := count + bool(packet.size)) > MAX_FRAMES:
                raise Refused(f"has over {MAX_FRAMES:,} frames")
        if container == "mov" and count < stream.frames:
            raise Refused(f"is a video that is cut short: it has {count:,} of its {stream.frames:,} frames")
        return count


def _decode(file: IO[bytes], container: str, wanted: Wanted, expected: int) -> tuple[list[Image], int]:
    places, pictures, count = set(wanted.of(expected)), [], 0
    with _open(file, container) as video:
        video.streams.video[0].codec_context.options = {"max_pixels": str(2 * LARGE_PIXELS)}
        for count, frame in enumerate(video.decode(video=0), 1):
            if count - 1 in places:
                pictures.append(wanted.shrunk(frame.to_image().rotate(frame.rotation, expand=True)))
    return pictures, count
