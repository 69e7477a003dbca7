"""What files, pipes, streams and cameras share: opening with PyAV, decoding, and timing."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from framelane.errors import Error
from framelane.memory.cuda.driver import Gpu
from framelane.picture import COLOR_SPACES
from framelane.sources.ffmpeg_options import is_decoder_option, is_input_option

if TYPE_CHECKING:
    from av import Packet, VideoCodecContext, VideoFrame, VideoStream
    from av.codec.hwaccel import HWAccel
    from av.container import InputContainer

# Or FFmpeg holds back seconds of a live source to count its rate, and then gives them in a burst.
LOW_DELAY = {"fpsprobesize": "0"}
# A bare H.264, H.265 or MJPEG stream has no header, and FFmpeg would look at seconds of it.
SHORT_LOOK = {"analyzeduration": "100000"}
_FALLBACK_RATE = 25
_KEY_FRAME_PATIENCE = 6  # Times the silence. Some cameras send key frames seldom.
_NO_TIMESTAMPS = 0x80  # AVFMT_NOTIMESTAMPS.
_FORMATS_WITH_JUMPS = {"mpegts", "mpeg", "hls"}
_JUMP_S = 10  # As FFmpeg's own command has it.
# These give no picture until it is whole, which with intra refresh takes no key frame.
_WAITING_DECODERS = ("h264", "hevc")
SEGMENTED_FORMATS = {"hls", "dash"}  # These come seconds at a time, even when they are live.
_COLOR_RANGES = {"limited": 1, "full": 2}
# FFmpeg would play these as pictures of text.
_TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}
# Other formats only guess their duration, so it says nothing about a missing end.
_FORMATS_WITH_A_DURATION = {"mov", "matroska", "flv", "mxf", "rtsp"}
_DURATION_SLACK_S = 0.25
_AVI_UNKNOWN_LENGTH = 1 << 30  # What FFmpeg declares when it writes to a pipe.
# WebM keeps alpha beside the picture, where FFmpeg's own decoders do not look.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_TS_PACKET_SIZES = (188, 192, 204)
_TS_SYNC = 0x47
TAIL_BYTES = 2 * max(_TS_PACKET_SIZES)


class VideoError(Error):
    """A source cannot be read. The message names it and the cause."""


class NotAVideo(VideoError):
    """FFmpeg finds no moving pictures in it."""


class Refused(VideoError):
    """A password, a certificate or an option is wrong, so trying again is unlikely to help."""


class Settings(NamedTuple):
    """How to open and decode a source."""

    options: Mapping[str, str] = {}
    """The user's, for FFmpeg."""
    keeps_alpha: bool = False
    ca_file: Path | None = None
    say: Callable[[str], None] = lambda _: None
    """Shows a notice. It gets the same one again whenever the source is opened again."""
    gpu: Gpu | None = None
    """Decodes what it can, and those frames stay on it."""


class Video(NamedTuple):
    """An open source."""

    name: str
    container: "InputContainer"
    stream: "VideoStream"
    decoder: "VideoCodecContext"


class Decoded(NamedTuple):
    frame: "VideoFrame"
    """As the decoder gave it. Its size and format may differ from the last one's."""
    seconds: float
    """When to show it, counted from the first frame. It always grows, also across openings."""
    pixel_aspect: Fraction | None
    is_live: bool
    """Whether it is due at once, as when the sender sets the pace."""


class Timeline:
    """Gives frames times that always grow, over any number of openings of a source."""

    def __init__(self) -> None:
        self._seconds: Fraction | None = None  # A sum of floats would drift.
        self._last_arrival = 0

    def place(
        self, video: Video, frames: Iterator["VideoFrame"], *, is_live: bool = False
    ) -> Iterator[Decoded]:
        stream = video.stream
        gap, previous, is_first = usual_gap(video), None, True
        time_base, aspect = stream.time_base, stream.sample_aspect_ratio
        # AVI stores no presentation times, and FFmpeg's guesses are out of order with B-frames.
        is_avi = video.container.format.name == "avi"
        # As with a camera's MJPEG over HTTP, for which FFmpeg makes up 25 frames a second.
        is_unstamped = is_live and bool(video.container.format.flags & _NO_TIMESTAMPS)
        may_jump, step = video.container.format.name in _FORMATS_WITH_JUMPS, gap
        first_coded_aspect, pixel_aspect = None, aspect
        for frame in frames:
            # The decoder is some frames ahead, but its aspect changes only with a key frame.
            if is_first or frame.key_frame:
                coded = video.decoder.sample_aspect_ratio
                first_coded_aspect = coded if is_first else first_coded_aspect
                # The container's comes first, but tells only how the video begins.
                pixel_aspect = (aspect or coded) if coded == first_coded_aspect else coded
            ticks = frame.dts if is_avi else frame.pts
            # Raw streams have no stamps, and in joined files they start again.
            has_jumped = False
            if ticks is not None and previous is not None and ticks > previous and time_base:
                last_step, step = step, (ticks - previous) * time_base
                has_jumped = may_jump and step > _JUMP_S + 2 * last_step  # A time-lapse has none.
                gap = gap if has_jumped else step
            previous, arrival = ticks, time.monotonic_ns()
            if self._seconds is None:
                self._seconds = Fraction()
            elif is_unstamped or (is_live and (is_first or has_jumped)):  # An outage takes time.
                self._seconds += Fraction(max(arrival - self._last_arrival, 1), 10**9)
            else:
                self._seconds += gap
            self._last_arrival, is_first = arrival, False
            yield Decoded(frame, float(self._seconds), pixel_aspect, is_live)


@contextlib.contextmanager
def open_video(
    name: str, place: Any, settings: Settings, defaults: Mapping[str, str], **arguments: Any
) -> Iterator[Video]:
    """Opens every kind of source, and sets up its decoder. The user's options beat `defaults`.

    Raises:
        VideoError: it has no video that can be decoded.
        FFmpegError: it cannot be opened.
    """
    from av.stream import Discard

    options = {**defaults, **settings.options}
    with settings.gpu or contextlib.nullcontext():
        container = open_input(place, options=options, hwaccel=nvdec_of(settings.gpu), **arguments)
    with container:
        if (stream := find_video(name, container)) is None:
            raise NotAVideo(f'"{name}" is not a video')
        if container.format.name in SEGMENTED_FORMATS:  # Or every variant would be fetched.
            for other in container.streams:
                other.discard = other.discard if other is stream else Discard.all
        decoder = _decoder_for(stream, settings)
        is_url = isinstance(place, str) and "://" in place
        for key in settings.options:
            if not (is_decoder_option(key) or is_input_option(key, container, is_url)):
                settings.say(f'FFmpeg has no use for "-o {key}" with "{name}".')
        try:
            yield Video(name, container, stream, decoder)
        finally:
            # Waits for the decoder's threads, which need the GIL to log. PyAV would hold it while
            # it frees them.
            decoder.flush_buffers()


def nvdec_of(gpu: Gpu | None) -> "HWAccel | None":
    """For `av.open`, which must be called within `with gpu`."""
    from av.codec.hwaccel import HWAccel, hwdevices_available

    if gpu is None or "cuda" not in hwdevices_available():
        return None
    # FFmpeg would otherwise make a context for each decoder, or refuse ours for its flags.
    options: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}
    return HWAccel("cuda", str(gpu.ordinal), options=options, is_hw_owned=True)


def _decoder_for(stream: "VideoStream", settings: Settings) -> "VideoCodecContext":
    from av import CodecContext

    decoder: Any = stream.codec_context
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    if settings.keeps_alpha and tags.get("alpha_mode") == "1" and decoder.name in _ALPHA_DECODERS:
        usual, decoder = decoder, CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
        decoder.colorspace, decoder.color_range = usual.colorspace, usual.color_range
    if decoder.name == "rawvideo":  # As `framelane cat` tags NUT.
        decoder.colorspace = COLOR_SPACES.get(tags.get("color_space", ""), decoder.colorspace)
        decoder.color_range = _COLOR_RANGES.get(tags.get("color_range", ""), decoder.color_range)
    if decoder.is_hwaccel:  # Enough to keep NVDEC busy. Each takes up a picture on the GPU.
        decoder.thread_count = 3
    decoder.options = {k: v for k, v in settings.options.items() if is_decoder_option(k)}
    return decoder  # type: ignore[no-any-return]


def require_pyav() -> None:
    try:
        import av  # noqa: F401
    except ImportError:
        raise VideoError('decoding needs PyAV: pip install "framelane[media]"') from None


def open_input(place: Any, **arguments: Any) -> "InputContainer":
    import av

    # Before version 19, PyAV refuses a file whose title is not UTF-8 unless it is told otherwise.
    if int(av.__version__.partition(".")[0]) < 19:
        arguments["metadata_errors"] = "replace"
    container: InputContainer = av.open(place, "r", **arguments)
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
    video: Video, *, is_live: bool = False, length: Callable[[], int] = lambda: 0
) -> Iterator["VideoFrame"]:
    """FFmpeg takes a file that was cut short for a shorter one, so this checks how it ends.

    `length` gives its count of bytes, once they have all been read.
    """
    from av import InvalidDataError

    name, container, stream, decoder = video
    if not is_live:  # Several frames at once, which delays each.
        decoder.thread_type = "AUTO"
    frames, reached_s, reached_byte, ends_mid_packet = 0, 0.0, 0, False
    for packet in _packets(container):  # Every stream, since the sound may outlast the pictures.
        if packet is not None:
            ends_mid_packet, reached_byte = packet.is_corrupt, (packet.pos or 0) + packet.size
            if (ticks := packet.dts if packet.pts is None else packet.pts) is not None:
                end = (ticks + (packet.duration or 0)) * packet.time_base
                reached_s = max(reached_s, float(end))
            if packet.stream_index != stream.index or not packet.size:
                continue
        try:
            decoded = decoder.decode(packet)
        except InvalidDataError:
            if frames:
                raise truncated(name, f"decoding fails after {frames} frames") from None
            continue  # A recording of a live stream may begin before its first key frame.
        frames += len(decoded)
        yield from decoded
    if frames == 0:
        raise truncated(name, "no picture in it can be decoded")
    if container.format.name == "yuv4mpegpipe":  # Nothing follows its last whole frame.
        ends_mid_packet = reached_byte < length()
    slack_s = _DURATION_SLACK_S + 2 * usual_gap(video)
    if ends_mid_packet or reached_s + slack_s < _declared_seconds(container, stream):
        raise truncated(name, f"it breaks off after {frames} frames")


def decode_live(video: Video, silence_s: float = math.inf) -> Iterator["VideoFrame"]:
    """A damaged packet is passed over, since the next key frame repairs the picture."""
    from av.error import ArgumentError, InvalidDataError, PatchWelcomeError

    name, container, stream, decoder = video
    has_begun, patience_s = decoder.name in _WAITING_DECODERS, _KEY_FRAME_PATIENCE * silence_s
    has_played = False
    last_heard = last_decoded = time.monotonic()
    for packet in _packets(container):
        # Sound may go on without pictures, and FFmpeg takes some timeouts for the end.
        if time.monotonic() - last_heard >= silence_s:
            raise VideoError(f'"{name}" has sent no picture for {silence_s:g} s')
        if last_heard - last_decoded >= patience_s:  # As when a camera is set to another codec.
            raise VideoError(f'"{name}" has sent nothing that can be decoded for {patience_s:g} s')
        if packet is None or (packet.stream_index == stream.index and packet.size):
            decoder.open(strict=False)  # A wrong option is no damage.
            has_begun = has_begun or (packet is not None and packet.is_keyframe)
            # A damaged header may also look like a wrong size, or like a feature that FFmpeg lacks.
            with contextlib.suppress(InvalidDataError, ArgumentError, PatchWelcomeError):
                for frame in decoder.decode(packet):
                    if has_begun := has_begun or frame.key_frame:
                        yield frame
                        has_played, last_decoded = True, time.monotonic()
            last_heard = time.monotonic()
    if not has_played:
        raise VideoError(f'"{name}" ended with no picture that can be decoded')


def _packets(container: "InputContainer") -> Iterator["Packet[Any] | None"]:
    """Those of all streams, and then None, which drains a decoder."""
    for packet in container.demux():
        # PyAV ends with an empty packet for each stream, and fails on one that began midway.
        if not packet.size and packet.pts is None and packet.dts is None:
            break
        yield packet
    yield None


def require_whole_packets(video: Video, tail: bytes) -> None:
    """MPEG-TS declares no length, but a cut seldom falls between two of its packets."""
    if video.container.format.name != "mpegts":
        return
    # The 4 further bytes of a Blu-ray's packet come before it, and the 16 of DVB's after it.
    for size, last in zip(_TS_PACKET_SIZES, (188, 188, 204), strict=True):
        if set(tail[-last::-size]) == {_TS_SYNC}:
            return
    raise truncated(video.name, "it ends within a packet")


def truncated(name: object, symptom: str) -> VideoError:
    return VideoError(f'"{name}" is truncated or damaged: {symptom}')


def unreadable(path: Path, error: OSError) -> VideoError:
    if isinstance(error, FileNotFoundError):
        return VideoError(f'"{path}" does not exist')
    return VideoError(f'"{path}" cannot be read: {error.strerror}')


def usual_gap(video: Video) -> Fraction:
    rates = [video.stream.average_rate, video.stream.guessed_rate]
    if video.container.format.flags & _NO_TIMESTAMPS:  # Its average is made up.
        rates.reverse()
    return 1 / Fraction(rates[0] or rates[1] or _FALLBACK_RATE)


def _declared_seconds(container: "InputContainer", stream: "VideoStream") -> float:
    from av import time_base

    if container.format.name == "avi" and stream.frames < _AVI_UNKNOWN_LENGTH:
        return float(stream.frames * (stream.time_base or 0))
    declares = container.format.name.partition(",")[0] in _FORMATS_WITH_A_DURATION
    return container.duration / time_base if declares and container.duration else 0.0
