"""Video files as upright pictures, decoded by PyAV."""

import contextlib
import os
import stat
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from framelane.sources.conversion import to_pixels
from framelane.sources.decoding import (
    Picture,
    Timeline,
    VideoError,
    decode_whole,
    find_video,
    open_input,
    require_pyav,
    truncated,
)
from framelane.sources.pixel_formats import RGB, Form

if TYPE_CHECKING:
    from av.container import InputContainer

_SIGNATURES = (b"ftyp", b"\x1a\x45\xdf\xa3", b"AVI ")  # MP4, Matroska and AVI.


def read_video(
    path: str | os.PathLike[str], form: Form = RGB, *, loop: bool = False
) -> Generator[Picture, None, None]:
    """Yield the pictures of a video file as fast as they decode, without end if `loop`.

    Raises:
        VideoError: PyAV is missing, or the file is no readable video. This comes from the
            iteration: a truncated file first yields the pictures that it has.
    """
    path, timeline = Path(path), Timeline()
    while True:
        with open_file(path) as container:
            if (stream := find_video(path, container)) is None:
                raise _unrecognized(path)
            for frame, seconds in timeline.place(stream, decode_whole(path, container, stream)):
                yield Picture(to_pixels(frame, form), seconds)
        if not loop:
            return


@contextlib.contextmanager
def open_file(path: Path) -> Iterator["InputContainer"]:
    """FFmpeg's errors, also those within the block, become a VideoError that names the cause."""
    require_pyav()
    from av import FFmpegError

    if not _first_bytes(path):
        raise VideoError(f'"{path}" is empty')
    try:
        # Otherwise FFmpeg takes what comes before a colon for a protocol, and %d for a number.
        container = open_input(f"file:{path.absolute()}", options={"pattern_type": "none"})
    except FFmpegError:
        raise _unrecognized(path) from None
    with container:
        try:
            yield container
        except FFmpegError as error:
            raise truncated(path, f'FFmpeg says "{error.strerror}"') from None


def _first_bytes(path: Path) -> bytes:
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise VideoError(f'"{path}" is {kind}, not a video file')
        with path.open("rb") as file:
            return file.read(12)
    except FileNotFoundError:
        raise VideoError(f'"{path}" does not exist') from None
    except OSError as error:
        raise VideoError(f'"{path}" cannot be read: {error.strerror}') from None


def _unrecognized(path: Path) -> VideoError:
    head = _first_bytes(path)
    if any(signature in head for signature in _SIGNATURES):
        return truncated(path, "its header or index is missing")
    return VideoError(f'"{path}" is not a video file')
