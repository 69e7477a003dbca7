"""Raw video in NUT, FFmpeg's container, which tells the frames' size, format and times."""

from fractions import Fraction
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from framelane.recording.video_clock import TICKS_PER_S, TIME_BASE, VideoClock

# With an index, the muxer's memory would grow for ever.
_MUXER_OPTIONS = {"write_index": "0", "flush_packets": "1"}
_BUFFER_SIZE = 1 << 20
_STREAM_HEADER = bytes.fromhex("4e5311405bf2f9db")
_HEADERS_END = 4096


class NutMuxer:
    """Makes bytes and writes none, so that a closed pipe is not met inside FFmpeg's callbacks."""

    def __init__(
        self, pix_fmt: str, size: tuple[int, int], pixel_aspect: Fraction, tags: dict[str, str]
    ) -> None:
        self._chunks: list[bytes] = []
        self._clock = VideoClock()
        self._container = av.open(
            self, "w", "nut", container_options=_MUXER_OPTIONS, buffer_size=_BUFFER_SIZE
        )
        # Readers disregard a rate as high as this, and go by the timestamps.
        self._stream = self._container.add_stream("rawvideo", TICKS_PER_S, time_base=TIME_BASE)
        codec = self._stream.codec_context
        codec.pix_fmt, (codec.width, codec.height) = pix_fmt, size
        self._stream.metadata.update(tags)
        self._container.start_encoding()
        self._header, self._new_header = _stream_headers(b"".join(self._chunks), pixel_aspect)

    def write(self, chunk: bytes) -> int:
        """For FFmpeg to call."""
        self._chunks.append(chunk)
        return len(chunk)

    def mux(self, data: NDArray[np.uint8], time_ns: int, meta: Any) -> list[bytes]:
        """All of the frame, so the stream may end after any."""
        packet: Any = av.Packet(data)
        packet.stream, packet.time_base, packet.is_keyframe = self._stream, TIME_BASE, True
        packet.pts = packet.dts = self._clock.advance(time_ns, meta)[0]
        self._container.mux(packet)
        chunks, self._chunks = self._chunks, []
        if self._header in chunks[0][:_HEADERS_END]:  # NUT repeats it now and then.
            chunks[0] = chunks[0].replace(self._header, self._new_header, 1)
        return chunks


def _stream_headers(headers: bytes, pixel_aspect: Fraction) -> tuple[bytes, bytes]:
    """The stream's header as it is, and with the pixel aspect, which PyAV cannot set.

    After its start code and length, it ends with the aspect's two sides, a colour type, and a CRC.
    """
    start = headers.index(_STREAM_HEADER)
    body = start + len(_STREAM_HEADER) + 1
    end = body + headers[body - 1]
    sides = _number(pixel_aspect.numerator) + _number(pixel_aspect.denominator)
    fields = headers[body : end - 7] + sides + headers[end - 5 : end - 4]
    return headers[start:end], _STREAM_HEADER + _number(len(fields) + 4) + fields + _crc(fields)


def _number(value: int, more: int = 0) -> bytes:
    """Seven bits to a byte, whose eighth says that more follow."""
    return (_number(value >> 7, 0x80) if value > 0x7F else b"") + bytes([value & 0x7F | more])


def _crc(data: bytes) -> bytes:
    crc = 0
    for byte in data:
        crc ^= byte << 24
        for _ in range(8):
            crc = crc << 1 ^ (0x104C11DB7 if crc >> 31 else 0)
    return crc.to_bytes(4)
