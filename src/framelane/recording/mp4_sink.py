"""Writes frames as H.264 in a fragmented MP4 file, which plays even if it is never finished.

FFmpeg's muxer keeps a fragment until a later frame comes, and PyAV cannot flush it. So each
fragment has a muxer of its own, which is closed.
"""

import contextlib
import io
from collections.abc import Iterator

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter
from numpy.typing import NDArray

from framelane._output import OutputFile
from framelane.lane.frame import Frame
from framelane.lane.internal import arrays_by_name
from framelane.picture import History, NotAPicture, render, resized
from framelane.recording import RecordingError
from framelane.recording.video_clock import TIME_BASE, USUAL_RATE, VideoClock

_MAX_SIDE = 16384
_MUXER_OPTIONS = {
    # With frag_discont, and no shifting, a fragment begins at the time of its first frame.
    "movflags": "empty_moov+default_base_moof+frag_custom+frag_discont+skip_trailer",
    "avoid_negative_ts": "disabled",
    "flush_packets": "1",
}
# The lane's writer waits for the encoder. With zerolatency it holds no frame for a kill to lose.
_ENCODER_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "crf": "20", "g": "60"}
_ADVICE = "Record to an .mcap file, which holds any frame."


class Mp4Sink:
    """The first picture sets the size of the video."""

    def __init__(self, file: OutputFile) -> None:
        if "libx264" not in av.codecs_available:
            raise RecordingError(f"this build of PyAV cannot encode H.264. {_ADVICE}")
        self._file = file
        # FFmpeg writes to memory, so that a full disk is not met inside its callbacks.
        self._header = io.BytesIO()
        self._container = av.open(self._header, "w", "mp4", container_options=_MUXER_OPTIONS)
        self._packets: list[av.Packet[av.VideoStream]] = []  # Those of the next fragment.
        self._fragments = 0
        self._stream = self._container.add_stream("libx264", USUAL_RATE, _ENCODER_OPTIONS)
        self._stream.time_base = TIME_BASE
        codec = self._stream.codec_context
        codec.time_base, codec.pix_fmt = self._stream.time_base, "yuv420p"
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        self._converter = VideoReformatter()
        self._size: tuple[int, int] | None = None
        self._clock = VideoClock()
        self._history = History(keeps_grey=True)  # A wrong guess would stay in the file.

    def track(self, lane: str) -> "Mp4Sink":
        """A video has only one."""
        return self

    def add(self, frame: Frame, time_ns: int) -> None:
        picture = self._converter.reformat(
            av.VideoFrame.from_ndarray(self._fit(_picture_of(frame, self._history)), "rgb24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
        picture.pts, gap = self._clock.advance(time_ns, frame.meta)
        picture.time_base = TIME_BASE
        with _naming_failures():
            for packet in self._stream.encode(picture):
                # It counts for a fragment's last frame, until the next fragment's time corrects it.
                packet.duration = gap
                self._packets.append(packet)

    def flush(self, *, wait: bool = False) -> None:
        if not self._packets:
            return
        packets, self._packets = self._packets, []
        self._fragments += 1
        with _naming_failures():
            if self._fragments == 1:
                self._container.start_encoding()
                self._file.write(self._header.getvalue())
            self._file.write(self._fragment_of(packets))

    def finish(self) -> None:
        self.flush()
        self._container.close()

    def _fragment_of(self, packets: "list[av.Packet[av.VideoStream]]") -> memoryview:
        output = io.BytesIO()
        options = {**_MUXER_OPTIONS, "fragment_index": str(self._fragments)}
        with av.open(output, "w", "mp4", container_options=options) as muxer:
            stream = muxer.add_stream_from_template(self._stream)
            stream.time_base = self._stream.time_base
            muxer.start_encoding()
            header_size = output.tell()
            for packet in packets:
                packet.stream = stream
                muxer.mux(packet)
        return output.getbuffer()[header_size:]

    def _fit(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        height, width = pixels.shape[:2]
        if max(width, height) > _MAX_SIDE:
            raise RecordingError(
                f"a video has at most {_MAX_SIDE} pixels a side, not {width}x{height}. {_ADVICE}"
            )
        if self._size is None:
            self._size = width, height
            encoder = self._stream.codec_context
            encoder.width, encoder.height = width + width % 2, height + height % 2
        elif self._size != (width, height):
            pixels = _letterbox(pixels, *self._size)
        # Players expect 4:2:0, which has even sides.
        rows, columns = self._size[1] % 2, self._size[0] % 2
        return (
            np.pad(pixels, ((0, rows), (0, columns), (0, 0)), "edge") if rows or columns else pixels
        )


@contextlib.contextmanager
def _naming_failures() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise RecordingError(f"FFmpeg cannot encode this: {error.strerror}. {_ADVICE}") from None


def _picture_of(frame: Frame, history: History) -> NDArray[np.uint8]:
    """Of named arrays, the first that is a picture."""
    problem = "it has no arrays"
    for array in (arrays := arrays_by_name(frame).values()):
        try:
            return render(array, frame.meta, history=history, beside=arrays).pixels
        except NotAPicture as error:
            problem = str(error)
    raise RecordingError(f"frame {frame.seq} cannot go into a video: {problem}. {_ADVICE}")


def _letterbox(pixels: NDArray[np.uint8], width: int, height: int) -> NDArray[np.uint8]:
    scale = min(width / pixels.shape[1], height / pixels.shape[0])
    rows, columns = (max(round(side * scale), 1) for side in pixels.shape[:2])
    scaled = resized(pixels, columns, rows)
    canvas = np.zeros((height, width, 3), np.uint8)
    top, left = (height - rows) // 2, (width - columns) // 2
    canvas[top : top + rows, left : left + columns] = scaled
    return canvas
