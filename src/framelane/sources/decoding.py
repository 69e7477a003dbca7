"""What files, images, streams and cameras share: opening with PyAV, decoding, and timing."""

from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from framelane.errors import Error

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

_FALLBACK_RATE = 25
# FFmpeg would play these as pictures of text.
_TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}
# Other formats only guess their duration, so it says nothing about a missing end.
_FORMATS_WITH_A_DURATION = {"mov", "matroska", "flv"}
_DURATION_SLACK_S = 0.25
_AVI_UNKNOWN_LENGTH = 1 << 30  # What FFmpeg declares when it writes to a pipe.


class VideoError(Error):
    """A source cannot be read. The message names it and the cause."""


class Picture(NamedTuple):
    pixels: NDArray[Any]
    """Contiguous, and by default RGB. The size may change between pictures."""
    seconds: float
    """When to show it, counted from the first picture. It always grows, also across loops."""


class Timeline:
    """Gives frames times that always grow, over any number of openings of a source."""

    def __init__(self) -> None:
        self._seconds: Fraction | None = None  # A sum of floats would drift.

    def place(
        self, stream: "VideoStream", frames: Iterator["VideoFrame"]
    ) -> Iterator[tuple["VideoFrame", float]]:
        gap, previous = _usual_gap(stream), None
        # AVI stores no presentation times, and FFmpeg's guesses are out of order with B-frames.
        is_avi = stream.container.format.name == "avi"
        for frame in frames:
            ticks = frame.dts if is_avi else frame.pts
            stamp = None if ticks is None or not frame.time_base else ticks * frame.time_base
            # Raw streams have no stamps, and in joined files they start again.
            if stamp is not None and previous is not None and stamp > previous:
                gap = stamp - previous
            previous = stamp
            self._seconds = Fraction() if self._seconds is None else self._seconds + gap
            yield frame, float(self._seconds)


def require_pyav() -> None:
    try:
        import av  # noqa: F401
    except ImportError:
        raise VideoError('decoding needs PyAV: pip install "framelane[media]"') from None


def open_input(url: str, **arguments: Any) -> "InputContainer":
    import av

    # Before version 19, PyAV refuses a file whose title is not UTF-8 unless it is told otherwise.
    if int(av.__version__.partition(".")[0]) < 19:
        arguments["metadata_errors"] = "replace"
    container: InputContainer = av.open(url, "r", **arguments)
    return container


def find_video(name: object, container: "InputContainer") -> "VideoStream | None":
    """The first stream of moving pictures, or None if the container is not media at all."""
    from av.stream import Disposition

    if container.format.name in _TEXT_FORMATS:
        return None
    for stream in container.streams.video:
        if not stream.disposition & Disposition.attached_pic:
            if stream.codec_context is None:
                raise VideoError(f'"{name}" is truncated, or in a codec that PyAV cannot decode')
            return stream
    if container.streams.audio:
        raise VideoError(f'"{name}" has audio but no video')
    return None


def decode_whole(
    name: object, container: "InputContainer", stream: "VideoStream"
) -> Iterator["VideoFrame"]:
    """FFmpeg takes a file that was cut short for a shorter one, so this checks how it ends."""
    from av import InvalidDataError

    # Several frames at once, which would delay a live source.
    stream.codec_context.thread_type = "AUTO"
    frames, reached_s, ends_mid_packet = 0, 0.0, False
    for packet in container.demux():  # Every stream, since the sound may outlast the pictures.
        if packet.size:
            ends_mid_packet = packet.is_corrupt
        if (ticks := packet.dts if packet.pts is None else packet.pts) is not None:
            end = (ticks + (packet.duration or 0)) * packet.time_base
            reached_s = max(reached_s, float(end))
        if packet.stream.index != stream.index:
            continue
        try:
            decoded = stream.decode(packet)
        except InvalidDataError:
            if frames:
                raise truncated(name, f"decoding fails after {frames} frames") from None
            continue  # A recording of a live stream may begin before its first key frame.
        frames += len(decoded)
        yield from decoded
    if frames == 0:
        raise truncated(name, "no picture in it can be decoded")
    slack_s = _DURATION_SLACK_S + 2 * _usual_gap(stream)
    if ends_mid_packet or reached_s + slack_s < _declared_seconds(container, stream):
        raise truncated(name, f"it breaks off after {frames} frames")


def truncated(name: object, symptom: str) -> VideoError:
    return VideoError(f'"{name}" is truncated or damaged: {symptom}')


def _usual_gap(stream: "VideoStream") -> Fraction:
    return 1 / Fraction(stream.average_rate or stream.guessed_rate or _FALLBACK_RATE)


def _declared_seconds(container: "InputContainer", stream: "VideoStream") -> float:
    from av import time_base

    if container.format.name == "avi" and stream.frames < _AVI_UNKNOWN_LENGTH:
        return float(stream.frames * (stream.time_base or 0))
    declares = container.format.name.partition(",")[0] in _FORMATS_WITH_A_DURATION
    return container.duration / time_base if declares and container.duration else 0.0
