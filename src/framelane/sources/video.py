"""Video files and pipes, decoded by PyAV."""

import contextlib
import io
import itertools
import os
import re
import stat
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from framelane.sources.conversion import convert
from framelane.sources.decoding import (
    LOW_DELAY,
    SHORT_LOOK,
    TAIL_BYTES,
    Decoded,
    NotAVideo,
    Settings,
    Timeline,
    VideoError,
    decode_whole,
    open_input,
    open_video,
    require_pyav,
    require_whole_packets,
    truncated,
    unreadable,
)
from framelane.sources.ffmpeg_log import watching_log
from framelane.sources.pixel_formats import RGB, Form
from framelane.sources.tls import require_certificates

_SIGNATURES = (b"ftyp", b"\x1a\x45\xdf\xa3", b"AVI ")  # MP4, Matroska and AVI.
# Raw pixels will not begin like these. First come H.264 and H.265, and then JPEG.
_BARE_STREAM_SIGNATURES = re.compile(
    rb"\0\0\0\x01([\x27Gg][BMXdnz\xf4]|@\x01\x0c|(\t|F\x01).\0{2,3}\x01)"
    rb"|\xff\xd8\xff(\xe0..(JFIF|AVI1)|\xe1..Exif|\xfe..Lavc|\xdb\0[C\x84])",
    re.DOTALL,
)
# y4m, NUT, Matroska, MP4, FLV, and MPEG-TS that begins with a table.
_PIPE_SIGNATURES = re.compile(
    rb"YUV4MPEG2 |nut/multimedia container|\x1a\x45\xdf\xa3|\0\0\0.ftyp|FLV\x01.\0\0\0\t"
    rb"|G@\x11[\x10-\x1f]\0B|G@\0[\x10-\x1f]\0\0\xb0|G@\0[\x30-\x3f].\0\xff{8}",
    re.DOTALL,
)
_PIPE = "standard input"
_IMAGE_FORMATS = re.compile("image2|.*_pipe")


class Picture(NamedTuple):
    pixels: NDArray[Any]
    seconds: float


def read_video(
    path: str | os.PathLike[str], form: Form = RGB, *, loop: bool = False
) -> Generator[Picture, None, None]:
    """Like `decode_file`, with each frame as an upright array."""
    for decoded in decode_file(Path(path), Settings(), loop=loop):
        yield Picture(convert(decoded.frame, form).pixels, decoded.seconds)


def decode_file(path: Path, settings: Settings, *, loop: bool = False) -> Iterator[Decoded]:
    """Yield the frames of a video file as fast as they decode, without end if `loop`.

    Raises:
        VideoError: PyAV is missing, or the file is no readable video. This comes from the
            iteration: a truncated file first yields the frames that it has.
    """
    require_pyav()
    from av import FFmpegError

    # Otherwise FFmpeg takes what comes before a colon for a protocol, and %d for a number.
    place, defaults = f"file:{path.absolute()}", {"pattern_type": "none"}
    if settings.options:  # They may let a playlist reach servers.
        defaults |= require_certificates(settings.ca_file)
    timeline = Timeline()
    while True:
        if not _first_bytes(path):
            raise VideoError(f'"{path}" is empty')
        video = None
        try:
            with (
                watching_log(str(path)) as log,
                open_video(str(path), place, settings, defaults) as video,
            ):
                is_image = _IMAGE_FORMATS.fullmatch(video.container.format.name)
                # FFmpeg would change its values.
                if is_image and video.decoder.name != "mjpeg" and not is_joined_images(path):
                    raise VideoError(f'"{path}" is unsupported: it is a {video.decoder.name} image')
                frames = decode_whole(video, length=lambda: path.stat().st_size)
                for decoded in timeline.place(video, frames):
                    log.check()
                    yield decoded
                require_whole_packets(video, _last_bytes(path))
        except (FFmpegError, NotAVideo) as error:
            if video is None or isinstance(error, NotAVideo):
                raise _unrecognized(path) from None
            raise truncated(path, f'FFmpeg says "{error.strerror}"') from None
        if not loop:
            return


def is_joined_images(path: Path) -> bool:
    """Whether it is several images, one after the other, as FFmpeg's image2pipe writes them."""
    from av import FFmpegError

    place, options = f"file:{path.absolute()}", {"pattern_type": "none"}
    with contextlib.suppress(FFmpegError), open_input(place, options=options) as container:
        if _IMAGE_FORMATS.fullmatch(container.format.name):
            pictures = (packet for packet in container.demux() if packet.size)
            return len(list(itertools.islice(pictures, 2))) == 2
    return False


def describes_itself(head: bytes) -> bool:
    """Whether a pipe that begins so holds a video, rather than raw pixels."""
    # MPEG-TS that is joined midway has only the G that begins each packet. So has a flat picture.
    starts = head[::188]
    is_packets = len(starts) >= 7 and not starts.strip(b"G") and head.count(b"G") < len(head) / 16
    return is_packets or bool(_PIPE_SIGNATURES.match(head) or _BARE_STREAM_SIGNATURES.match(head))


def decode_pipe(pipe: io.BufferedReader, settings: Settings) -> Iterator[Decoded]:
    """Yield frames as they arrive. Raises VideoError if the pipe holds no video, or breaks off."""
    require_pyav()
    from av import FFmpegError

    defaults = LOW_DELAY | require_certificates(settings.ca_file)
    defaults["protocol_whitelist"] = "none"  # A piped playlist reaches no file or server.
    if _BARE_STREAM_SIGNATURES.match(pipe.peek(1)):
        defaults |= SHORT_LOOK
    source, video = _Pipe(pipe), None
    try:
        with (
            watching_log(_PIPE) as log,
            open_video(_PIPE, source, settings, defaults, buffer_size=1 << 20) as video,
        ):
            frames = decode_whole(video, is_live=True, length=lambda: source.count)
            for decoded in Timeline().place(video, frames, is_live=True):
                log.check()
                yield decoded
            require_whole_packets(video, source.tail)
    except (FFmpegError, NotAVideo) as error:
        if video is None or isinstance(error, NotAVideo):
            raise VideoError(
                f"{_PIPE} is not a video such as y4m, NUT or MPEG-TS. Raw frames need --size, "
                "such as --size 1280x720."
            ) from None
        raise truncated(_PIPE, f'FFmpeg says "{error.strerror}"') from None


class _Pipe:
    """Gives FFmpeg what has arrived without waiting for more, and remembers how it ended."""

    def __init__(self, pipe: io.BufferedReader) -> None:
        self._pipe = pipe
        self.count, self.tail = 0, b""

    def read(self, size: int) -> bytes:
        data = self._pipe.read1(size)
        self.count += len(data)
        self.tail = (self.tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
        return data


def _last_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
        return file.read(TAIL_BYTES)


def _first_bytes(path: Path) -> bytes:
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise VideoError(f'"{path}" is {kind}, not a video file')
        with path.open("rb") as file:
            return file.read(12)
    except OSError as error:
        raise unreadable(path, error) from None


def _unrecognized(path: Path) -> VideoError:
    head = _first_bytes(path)
    if any(signature in head for signature in _SIGNATURES):
        return truncated(path, "its header or index is missing")
    return VideoError(f'"{path}" is not a video file')
