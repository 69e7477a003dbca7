"""Writes the frames of many lanes to an indexed MCAP file, in constant memory.

Each lane has chunks of its own, which its own thread sums and compresses. Only the writing takes
turns. A frame's messages are always in one chunk, so a file that breaks off has no part of a frame.

The mcap library serializes the rare records. Its Writer is not used, because that keeps every
chunk's index in memory until the end, and copies each frame several times.
"""

import collections
import platform
import re
import struct
import threading
import unicodedata
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

import lz4.frame  # type: ignore[import-untyped]
import zstandard
from mcap import records
from mcap.data_stream import RecordBuilder
from mcap.opcode import Opcode
from mcap.writer import MCAP0_MAGIC

from framelane import __version__
from framelane._output import OutputFile
from framelane.errors import LimitExceeded
from framelane.lane.frame import Frame
from framelane.recording.encoding import FrameEncoder
from framelane.recording.format import (
    CHUNK_HEAD,
    CHUNK_INDEX,
    FRAME,
    IMAGE,
    INDEX_OFFSET,
    LANE_KEY,
    LENGTH,
    MACHINE_KEY,
    MESSAGE_HEAD,
    PROFILE,
    RECORD_HEAD,
    SCHEMAS,
    VERSION,
    VERSION_KEY,
    Piece,
)

_CHUNK_BYTES = 256 << 10
_DIRECT_BYTES = 128 << 10  # For less, a chunk and a system call cost more than a copy.
_MAX_SEPARATE_FRAMES = 32
_MAX_QUEUED_CHUNKS = 64
_MAX_CHANNELS = 0xFFFF
_MAX_IMAGE_TOPICS = 64  # Of a lane, whose keys may be new in every frame.
_MAX_TOPIC = 120  # For each of a lane's name and an array's. ROS takes 247 characters.
_SCHEMA_IDS = {FRAME: 1, IMAGE: 2}
_MESSAGE = int(Opcode.MESSAGE)
_CRC = struct.Struct("<I")
_MESSAGE_START = struct.Struct(RECORD_HEAD.format + MESSAGE_HEAD.format[1:])
_INDEX_START = struct.Struct("<BQHI")  # A record's head, the channel, and its entries' size.
_INDEX_ENTRY = struct.Struct("<QQ")  # A message's time and offset.


class _Chunk(NamedTuple):
    first_ns: int
    last_ns: int
    size: int
    crc: int
    stored: list[Piece]
    indexes: dict[int, bytearray]  # By channel.


class McapSink:
    """`compression` is "", "lz4" or "zstd"."""

    def __init__(self, file: OutputFile, compression: str = "") -> None:
        self.compression = compression
        self._file, self._codec = file, compression.encode()
        # Of a Chunk Index: the Message Indexes' size, the codec, and the stored and whole size.
        self._index_end = struct.Struct(f"<QI{len(self._codec)}sQQ")
        self._tracks: dict[str, _Track] = {}
        self._channels: list[records.Channel] = []
        self._topics: set[str] = set()
        self._naming = threading.RLock()  # For those three.
        self._queued: collections.deque[_Chunk] = collections.deque()
        self._writing = threading.Lock()  # For all that follows.
        self._chunk_indexes: IO[bytes] | None = None
        self._counts: collections.Counter[int] = collections.Counter()
        self._channels_written = self._chunks = self._first_ns = self._last_ns = 0

    def track(self, lane: str) -> "_Track":
        with self._naming:
            if lane not in self._tracks:
                self._tracks[lane] = _Track(self, lane)
            return self._tracks[lane]

    def add_channel(self, lane: str, schema: str, wanted_topic: str) -> tuple[int, str]:
        with self._naming:
            if len(self._channels) == _MAX_CHANNELS:
                raise LimitExceeded(f"a file has at most {_MAX_CHANNELS} topics. Use --segment.")
            topic, number = wanted_topic, 1
            while topic in self._topics:
                topic = f"{wanted_topic}_{(number := number + 1)}"
            self._topics.add(topic)
            metadata = {
                VERSION_KEY: VERSION,
                LANE_KEY: lane.encode(errors="replace").decode(),
                MACHINE_KEY: platform.machine(),
                "offered_qos_profiles": "",
            }
            channel = len(self._channels) + 1
            self._channels.append(
                records.Channel(channel, topic, "cdr", metadata, _SCHEMA_IDS[schema])
            )
            return channel, topic

    def write(self, chunk: _Chunk, *, may_queue: bool) -> None:
        """If another lane is writing, a chunk that may be queued is left to that one."""
        self._queued.append(chunk)
        must_wait = not may_queue or len(self._queued) > _MAX_QUEUED_CHUNKS
        while (must_wait or self._queued) and self._writing.acquire(blocking=must_wait):
            must_wait = False
            try:
                for _ in range(len(self._queued)):
                    self._write_chunk(self._queued.popleft())
            finally:
                self._writing.release()

    def finish(self) -> None:
        """Every track has been flushed."""
        assert self._chunk_indexes is not None
        with self._file.naming_failures(), self._chunk_indexes:
            self._file.write(_serialize(records.DataEnd(data_section_crc=0)))
            crc = 0
            for piece in self._summary(self._chunk_indexes):
                self._file.write(piece)
                crc = zlib.crc32(piece, crc)
            self._file.write(_CRC.pack(crc), MCAP0_MAGIC)

    def _write_chunk(self, chunk: _Chunk) -> None:
        before = b""
        if self._chunks == 0:
            header = records.Header(PROFILE, f"framelane/{__version__}")
            before = MCAP0_MAGIC + _serialize(header, *_schemas())
        # Outside the chunks, so that a file with no summary tells its lanes without being read.
        if channels := self._channels[self._channels_written :]:
            before += _serialize(*channels)
            self._channels_written += len(channels)
        start, stored_size = self._file.size + len(before), sum(map(len, chunk.stored))
        fields = CHUNK_HEAD.pack(*chunk[:4], len(self._codec)) + self._codec
        fields += LENGTH.pack(stored_size)
        head = RECORD_HEAD.pack(Opcode.CHUNK, len(fields) + stored_size) + fields
        after, offsets, length = bytearray(), b"", len(head) + stored_size
        for channel, entries in chunk.indexes.items():
            offsets += INDEX_OFFSET.pack(channel, start + length + len(after))
            size = _INDEX_START.size - RECORD_HEAD.size + len(entries)
            after += _INDEX_START.pack(Opcode.MESSAGE_INDEX, size, channel, len(entries)) + entries
            self._counts[channel] += len(entries) // _INDEX_ENTRY.size
        self._file.write(before, head, *chunk.stored, after)
        self._first_ns = min(self._first_ns or chunk.first_ns, chunk.first_ns)
        self._last_ns = max(self._last_ns, chunk.last_ns)
        self._chunks += 1
        index = CHUNK_INDEX.pack(chunk.first_ns, chunk.last_ns, start, length, len(offsets))
        index += offsets + self._index_end.pack(
            len(after), len(self._codec), self._codec, stored_size, chunk.size
        )
        with self._file.naming_failures():
            self._chunk_indexes = self._chunk_indexes or self._file.open_scratch()
            self._chunk_indexes.write(RECORD_HEAD.pack(Opcode.CHUNK_INDEX, len(index)) + index)

    def _summary(self, chunk_indexes: IO[bytes]) -> Iterator[bytes]:
        """All that the footer's CRC covers. Each piece is written before the next is made."""
        channels = self._channels[: self._channels_written]
        statistics = records.Statistics(
            attachment_count=0,
            channel_count=len(channels),
            channel_message_counts={channel.id: self._counts[channel.id] for channel in channels},
            chunk_count=self._chunks,
            message_count=self._counts.total(),
            message_start_time=self._first_ns,
            message_end_time=self._last_ns,
            metadata_count=0,
            schema_count=len(_SCHEMA_IDS),
        )
        chunk_indexes.seek(0)
        groups = {
            Opcode.SCHEMA: iter([_serialize(*_schemas())]),
            Opcode.CHANNEL: iter([_serialize(*channels)]),
            Opcode.STATISTICS: iter([_serialize(statistics)]),
            Opcode.CHUNK_INDEX: iter(lambda: chunk_indexes.read(_CHUNK_BYTES), b""),
        }
        offsets = []
        for opcode, pieces in groups.items():
            start = self._file.size
            yield from pieces
            offsets.append(records.SummaryOffset(opcode, start, self._file.size - start))
        footer = records.Footer(offsets[0].group_start, self._file.size, summary_crc=0)
        yield _serialize(*offsets, footer)[: -_CRC.size]


class _Track:
    """One lane's part of the file. One thread at a time uses it."""

    def __init__(self, sink: McapSink, lane: str) -> None:
        self._sink, self._lane = sink, lane
        channel, self._topic = sink.add_channel(lane, FRAME, _topic_for(lane))
        self._encoder = FrameEncoder(lane, channel, self._image_channel)
        self._image_channels: dict[str | None, tuple[int, str]] = {}
        self._waiting: list[Piece] = []  # The frames of the next chunk.
        self._waiting_bytes = 0
        self._indexes: dict[int, bytearray] = collections.defaultdict(bytearray)
        self._first_ns = self._last_ns = 0

    def add(self, frame: Frame, time_ns: int) -> None:
        if time_ns <= self._last_ns:  # It is what joins a frame's messages.
            time_ns = self._last_ns + 1
        messages, sequence = self._encoder.encode(frame, time_ns), frame.seq & 0xFFFF_FFFF
        self._first_ns, self._last_ns = self._first_ns or time_ns, time_ns
        pieces: list[Piece] = []
        offset = self._waiting_bytes
        for channel, size, body in messages:
            length = MESSAGE_HEAD.size + size
            pieces.append(
                _MESSAGE_START.pack(_MESSAGE, length, channel, sequence, time_ns, time_ns)
            )
            pieces += body
            self._indexes[channel] += _INDEX_ENTRY.pack(time_ns, offset)
            offset += RECORD_HEAD.size + length
        if offset - self._waiting_bytes >= _DIRECT_BYTES:
            self._end_chunk(pieces, may_queue=False)  # Straight from the lane's memory.
            return
        self._waiting.append(b"".join(pieces))
        self._waiting_bytes = offset
        if offset >= _CHUNK_BYTES:
            self.flush()

    def flush(self, *, wait: bool = False) -> None:
        if self._indexes:
            self._end_chunk([], may_queue=not wait)

    def _end_chunk(self, last_frame: list[Piece], *, may_queue: bool) -> None:
        is_tiny = len(self._waiting) > _MAX_SEPARATE_FRAMES  # One more copy then costs less.
        pieces = [*([b"".join(self._waiting)] if is_tiny else self._waiting), *last_frame]
        first_ns, indexes = self._first_ns, self._indexes
        self._waiting, self._waiting_bytes, self._first_ns = [], 0, 0
        self._indexes = collections.defaultdict(bytearray)
        size, crc = sum(map(len, pieces)), 0
        for piece in pieces:
            crc = zlib.crc32(piece, crc)
        stored = _compressed(self._sink.compression, pieces, size)
        chunk = _Chunk(first_ns, self._last_ns, size, crc, stored, indexes)
        self._sink.write(chunk, may_queue=may_queue)

    def _image_channel(self, name: str | None) -> tuple[int, str] | None:
        if name not in self._image_channels and len(self._image_channels) < _MAX_IMAGE_TOPICS:
            topic = self._topic + _topic_for(name or "image")
            self._image_channels[name] = self._sink.add_channel(self._lane, IMAGE, topic)
        return self._image_channels.get(name)


def _topic_for(name: str) -> str:
    """A ROS name has parts of ASCII letters, digits and single underscores, led by no digit."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    parts = (re.sub("[^A-Za-z0-9]+", "_", part).strip("_") for part in re.split("[./]", plain))
    topic = "".join(f"/n{part}" if part[0].isdigit() else f"/{part}" for part in parts if part)
    return topic[:_MAX_TOPIC].rstrip("/_") or "/unnamed"


def _compressed(codec: str, pieces: list[Piece], size: int) -> list[Piece]:
    """Both libraries let other threads run meanwhile."""
    if codec == "zstd":
        stream = zstandard.ZstdCompressor(level=1).compressobj(size)
        return [*map(stream.compress, pieces), stream.flush()]
    if codec == "lz4":
        frame = lz4.frame.LZ4FrameCompressor()
        return [frame.begin(size), *map(frame.compress, pieces), frame.flush()]
    return pieces


def _schemas() -> list[records.Schema]:
    return [
        records.Schema(id=number, name=name, encoding="ros2msg", data=SCHEMAS[name].encode())
        for name, number in _SCHEMA_IDS.items()
    ]


def _serialize(*some: records.McapRecord) -> bytes:
    builder = RecordBuilder()
    for record in some:
        record.write(builder)
    return builder.end()  # type: ignore[no-untyped-call, no-any-return]
