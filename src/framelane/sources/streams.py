"""Stream URLs and V4L2 cameras as upright pictures.

FFmpeg waits for these without answering signals, so a command reads them on another thread.
"""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from framelane._text import without_secrets
from framelane.sources.conversion import to_pixels
from framelane.sources.decoding import (
    Picture,
    Timeline,
    VideoError,
    decode_whole,
    find_video,
    open_input,
    require_pyav,
)
from framelane.sources.pixel_formats import Form
from framelane.sources.tls import reporting_refusals, require_certificates

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

_SILENCE_S = 10.0
_OPTIONS = {
    "rtsp_flags": "prefer_tcp",  # RTSP over UDP loses packets of large frames.
    "http_persistent": "0",  # Or PyAV 19 aborts the process if a playlist's last segment fails.
}
_SEGMENTED_FORMATS = {"hls", "dash"}  # These come seconds at a time, even when they are live.
_NO_CONNECTION = "the connection failed or broke off, or the server cannot seek in the file"
_CAMERA_CAUSES = {
    errno.ENOTTY: "it is not a V4L2 camera",
    errno.ENODEV: "it captures no video. Many cameras have a second device: try the other one.",
    errno.EACCES: 'permission denied. Join the group "video".',
    errno.EBUSY: "another program is using it",
}


def read_stream(
    url: str,
    form: Form,
    *,
    loop: bool = False,
    ca_file: Path | None = None,
    silence_s: float = _SILENCE_S,
) -> Iterator[tuple[Picture, bool]]:
    """Yield each picture, and whether it is live: whether the sender sets the pace.

    Raises:
        VideoError: the stream cannot be opened, breaks off, is silent for `silence_s`, or has a
            TLS certificate that `ca_file`, or else the system's store, does not vouch for.
    """
    require_pyav()
    from av import ExitError, FFmpegError, InvalidDataError

    name, timeline = without_secrets(url), Timeline()
    options = _OPTIONS | require_certificates(ca_file)
    try:
        while True:
            with (
                reporting_refusals(name) as check_certificates,
                open_input(url, options=options, timeout=silence_s) as source,
            ):
                if (stream := find_video(name, source)) is None:
                    raise VideoError(f'"{name}" is not a video')
                is_live = not source.duration and source.format.name not in _SEGMENTED_FORMATS
                frames = (_decode_live if is_live else decode_whole)(name, source, stream)
                try:
                    for frame, seconds in timeline.place(stream, frames):
                        check_certificates()
                        yield Picture(to_pixels(frame, form), seconds), is_live
                finally:
                    # Waits for the decoder's threads, which need the GIL to log. PyAV 18.0 would
                    # hold it while it frees them.
                    stream.codec_context.flush_buffers()
            if not loop:
                return
    except ExitError:
        raise VideoError(f'"{name}" has sent nothing for {silence_s:g} s') from None
    except InvalidDataError:
        raise VideoError(f'"{name}" is not a video, or is damaged') from None
    except FFmpegError as error:
        cause = _NO_CONNECTION if error.errno == errno.EIO else error.strerror
        raise VideoError(f'"{name}" cannot be read: {cause}') from None


def read_camera(path: Path, form: Form, rate: float | None = None) -> Iterator[Picture]:
    """The camera is asked for the size and `rate`. If it gives another size, that is scaled.

    Raises:
        VideoError: the device is no camera, is not available, or fails.
    """
    require_pyav()
    from av import FFmpegError

    options = {"framerate": f"{rate:g}"} if rate else {}
    if form.size is not None:
        options["video_size"] = "{}x{}".format(*form.size)
    try:
        with open_input(str(path), format="v4l2", options=options) as camera:
            stream = camera.streams.video[0]
            for frame, seconds in Timeline().place(stream, _decode_live(path, camera, stream)):
                yield Picture(to_pixels(frame, form), seconds)
    except FFmpegError as error:
        cause = _CAMERA_CAUSES.get(error.errno or 0, error.strerror)
        raise VideoError(f'"{path}" cannot be read: {cause}') from None


def _decode_live(
    name: object, container: "InputContainer", stream: "VideoStream"
) -> Iterator["VideoFrame"]:
    """A damaged packet is passed over, since the next key frame repairs the picture."""
    from av import InvalidDataError

    frame = None
    for packet in container.demux(stream):
        with contextlib.suppress(InvalidDataError):
            for frame in stream.decode(packet):
                yield frame
    if frame is None:
        raise VideoError(f'"{name}" ended with no picture that can be decoded')
