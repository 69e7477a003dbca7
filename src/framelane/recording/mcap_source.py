"""Reads the messages of any MCAP file in time order: by its index, or else by its records' heads.

The mcap library's readers need a finished file to seek, copy each message several times, and
believe any length. Damage is a ValueError here, or one of MALFORMED.
"""

import array
import heapq
import io
import itertools
import os
import struct
import zlib
from collections.abc import Iterator, Set
from pathlib import Path

import lz4.frame  # type: ignore[import-untyped]
import numpy as np
import zstandard
from mcap import records
from mcap.data_stream import ReadDataStream
from mcap.exceptions import McapError
from mcap.opcode import Opcode
from mcap.writer import MCAP0_MAGIC

from framelane._native import require_headroom
from framelane.recording import RecordingError
from framelane.recording.format import (
    CHUNK_HEAD,
    CHUNK_INDEX,
    INDEX_OFFSET,
    LENGTH,
    MAX_RECORD_BYTES,
    MESSAGE_HEAD,
    RECORD_HEAD,
    Channel,
)

MALFORMED = ValueError, struct.error, McapError

_LARGE_BYTES = 64 << 20
_BLOCK_BYTES = 1 << 20
_MAX_CHUNK_RECORDS = 1_000_000
_BYTES_PER_RECORD = 400  # Of the objects that stand for it.
# Chunks that overlap in time are in memory together. Past both limits, the file is refused.
_MAX_OPEN_CHUNKS, _MAX_OPEN_BYTES = 64, 2 << 30
_FOOTER = struct.Struct("<BQQQI")  # A record's head, where the summary and its offsets are, a CRC.
_DECOMPRESSORS = {b"lz4": lz4.frame.open, b"zstd": zstandard.open}
_ANY_CHANNEL: frozenset[int] = frozenset()


class McapFile:
    """A span is a chunk, or a run of messages outside chunks. Each takes 48 bytes of memory."""

    def __init__(self, path: Path) -> None:
        self.channels: dict[int, Channel] = {}
        self._schemas: dict[int, str] = {}
        # For each span: first and last time, offset, length, and the number of its set of channels.
        self._spans = array.array("Q")
        self._channel_sets: dict[frozenset[int], int] = {}
        self._is_indexed = False
        self._file = path.open("rb")
        try:
            self._size = os.fstat(self._file.fileno()).st_size
            if not (magic := self._file.read(len(MCAP0_MAGIC))):
                raise RecordingError(f'"{path}" is empty')
            if not MCAP0_MAGIC.startswith(magic):
                raise RecordingError(
                    f'"{path}" is not an MCAP recording. For a video, use: framelane pub LANE VIDEO'
                )
            end = self._size - len(MCAP0_MAGIC)
            self.is_finished = end > 0 and self._read(end, len(MCAP0_MAGIC)) == MCAP0_MAGIC
            if self.is_finished and self._read_summary(end - _FOOTER.size):
                self._is_indexed = True
            else:
                self._scan()
        except BaseException:
            self.close()
            raise
        self._table = np.frombuffer(self._spans, np.uint64).reshape(-1, 5)
        self._order = np.argsort(self._table[:, 0], kind="stable")
        self.is_empty = not self._spans
        timed = self._table[self._table[:, 1] > 0, :2]  # A chunk with no message has no times.
        self.first_ns, self.last_ns = (int(timed.min()), int(timed.max())) if timed.size else (0, 0)

    def close(self) -> None:
        self._file.close()

    def messages(
        self, wanted: Set[int], start_ns: int, end_ns: int
    ) -> Iterator[tuple[int, int, memoryview]]:
        """The time, channel and data of each, from `start_ns` until before `end_ns`."""
        is_needed = [not some or not some.isdisjoint(wanted) for some in self._channel_sets]
        # Each open span's next message, with the rest of them in reverse, and the span's size.
        heap: list[tuple[int, int, list[tuple[int, int, memoryview]], int]] = []
        open_bytes = 0
        for row in itertools.chain(self._order, [None]):
            first_ns = end_ns
            if row is not None:
                first_ns, last_ns, offset, length, channels = self._table[row].tolist()
                if last_ns < start_ns or first_ns >= end_ns or not is_needed[channels]:
                    continue
            while heap and heap[0][0] < first_ns:
                _, place, rest, size = heap[0]
                yield rest.pop()
                if rest:
                    heapq.heapreplace(heap, (rest[-1][0], place, rest, size))
                else:
                    heapq.heappop(heap)
                    open_bytes -= size
            if row is None:
                return
            found, size = [], 0
            for opcode, content in self._records_of_span(offset, length):
                size += len(content) + _BYTES_PER_RECORD
                if opcode == Opcode.MESSAGE:
                    channel, _, time_ns, _ = MESSAGE_HEAD.unpack_from(content)
                    if channel in wanted and start_ns <= time_ns < end_ns:
                        found.append((time_ns, channel, content[MESSAGE_HEAD.size :]))
            if found:
                found.sort(key=lambda message: message[0])
                heapq.heappush(heap, (found[0][0], int(row), found[::-1], size))
                open_bytes += size
            if len(heap) > _MAX_OPEN_CHUNKS and open_bytes > _MAX_OPEN_BYTES:
                raise ValueError("its messages are too far out of order. Sort it with: mcap sort")

    def _read_summary(self, footer_at: int) -> bool:
        """Whether there is a whole one that has the channels and the chunks."""
        if footer_at < 0:
            return False
        opcode, _, start, _, crc = _FOOTER.unpack(self._read(footer_at, _FOOTER.size))
        if opcode != Opcode.FOOTER or not 0 < start <= footer_at:
            return False
        found, end = 0, footer_at + _FOOTER.size - 4
        for at in range(start, end, _BLOCK_BYTES) if crc else ():
            found = zlib.crc32(self._read(at, min(end - at, _BLOCK_BYTES)), found)
        if found != crc:
            return False
        counts: dict[int, int] = {}
        for opcode, _, length in self._heads(start):
            if opcode == Opcode.CHUNK_INDEX:
                content = self._file.read(_affordable(length))
                *span, map_size = CHUNK_INDEX.unpack_from(content)
                offsets = INDEX_OFFSET.iter_unpack(content[CHUNK_INDEX.size :][:map_size])
                self._add_span(span, frozenset(channel for channel, _ in offsets))
            elif opcode == Opcode.STATISTICS:
                stream = _stream(self._file.read(_affordable(length)))
                counts = records.Statistics.read(stream).channel_message_counts
            elif opcode in (Opcode.SCHEMA, Opcode.CHANNEL):
                self._note(opcode, self._file.read(_affordable(length)))
        if not self._spans or not self.channels:
            del self._spans[:]
            return False
        if counts:  # A filter may leave the channels that it has emptied.
            self.channels = {n: channel for n, channel in self.channels.items() if counts.get(n)}
        return True

    def _scan(self) -> None:
        spans, is_in_run, has_channels_in_chunks = self._spans, False, None
        for opcode, offset, length in self._heads(len(MCAP0_MAGIC)):
            size = RECORD_HEAD.size + length
            if opcode == Opcode.DATA_END or self._is_cut(opcode, offset, size):
                return
            if opcode in (Opcode.SCHEMA, Opcode.CHANNEL):
                self._note(opcode, self._file.read(_affordable(length)))
            elif opcode == Opcode.CHUNK:
                _affordable(length)
                first_ns, last_ns, *_ = CHUNK_HEAD.unpack(self._file.read(CHUNK_HEAD.size))
                self._add_span([first_ns, last_ns, offset, size], _ANY_CHANNEL)
                if has_channels_in_chunks is None:
                    has_channels_in_chunks = not self.channels
                for record in self._records_of_span(offset, size) if has_channels_in_chunks else ():
                    self._note(*record)
            elif opcode == Opcode.MESSAGE:
                time_ns = MESSAGE_HEAD.unpack(self._file.read(MESSAGE_HEAD.size))[2]
                if is_in_run and spans[-2] + size < _BLOCK_BYTES:
                    spans[-5], spans[-4] = min(spans[-5], time_ns), max(spans[-4], time_ns)
                    spans[-2] += size
                else:
                    self._add_span([time_ns, time_ns, offset, size], _ANY_CHANNEL)
            is_in_run = opcode == Opcode.MESSAGE

    def _is_cut(self, opcode: int, offset: int, size: int) -> bool:
        """Whether the zeros that a power cut may leave at the end begin within this record."""
        if self.is_finished or opcode not in (Opcode.SCHEMA, Opcode.CHANNEL, Opcode.CHUNK):
            return False
        last = offset + _affordable(size) - 1
        if any(os.pread(self._file.fileno(), 2, last)):  # Or the next record's opcode.
            return False
        if opcode != Opcode.CHUNK:  # No message follows that needs it.
            return True
        try:
            return not list(self._records_of_span(offset, size))
        except MALFORMED:
            return True

    def _heads(self, offset: int) -> Iterator[tuple[int, int, int]]:
        """The opcode, offset and length of each whole record, with the file at its content."""
        while (left := self._size - offset - RECORD_HEAD.size) >= 0:
            self._file.seek(offset)
            opcode, length = RECORD_HEAD.unpack(self._file.read(RECORD_HEAD.size))
            if opcode == Opcode.FOOTER:
                return
            if opcode == 0 or length > left:  # A power cut may leave zeros at the end.
                break
            yield opcode, offset, length
            offset += RECORD_HEAD.size + length
        if self.is_finished:
            raise ValueError("a record has an impossible type or length")

    def _add_span(self, span: list[int], channels: frozenset[int]) -> None:
        if span[2] + span[3] > self._size:
            raise ValueError("its index points past its end")
        number = self._channel_sets.setdefault(channels, len(self._channel_sets))
        self._spans.extend([*span, number])

    def _note(self, opcode: int, content: bytes | memoryview) -> None:
        if opcode == Opcode.SCHEMA:
            schema = records.Schema.read(_stream(content))
            self._schemas[schema.id] = schema.name
        elif opcode == Opcode.CHANNEL:
            new = records.Channel.read(_stream(content))
            kind = self._schemas.get(new.schema_id, "")
            self.channels[new.id] = Channel(new.topic, kind, new.message_encoding, new.metadata)

    def _records_of_span(self, offset: int, length: int) -> Iterator[tuple[int, memoryview]]:
        for opcode, content in _records_in(self._read(offset, _affordable(length))):
            if opcode == Opcode.CHUNK:
                yield from _records_in(_unpacked(content))
            elif self._is_indexed:
                raise ValueError("its index points to something that is no chunk")
            else:
                yield opcode, content

    def _read(self, offset: int, size: int) -> memoryview:
        """At any offset, so that several iterations may go on at once."""
        buffer, done = np.empty(size, np.uint8).data, 0
        while done < size:
            if not (count := os.preadv(self._file.fileno(), [buffer[done:]], offset + done)):
                raise ValueError("it has become shorter")
            done += count
        return buffer


def _records_in(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    start = 0
    for _ in range(_MAX_CHUNK_RECORDS):
        if start == len(data):
            return
        opcode, length = RECORD_HEAD.unpack_from(data, start)
        start += RECORD_HEAD.size + length
        if opcode == 0 or start > len(data):
            raise ValueError("a record has an impossible type or length")
        yield opcode, data[start - length : start]
    raise ValueError(f"a chunk has {_MAX_CHUNK_RECORDS:,} records or more")


def _unpacked(chunk: memoryview) -> memoryview:
    _, _, size, crc, name_length = CHUNK_HEAD.unpack_from(chunk)
    name_end = CHUNK_HEAD.size + name_length
    (stored,) = LENGTH.unpack_from(chunk, name_end)
    data = chunk[name_end + LENGTH.size :][:stored]
    if name_length:
        data = _decompress(bytes(chunk[CHUNK_HEAD.size : name_end][:20]), data, _affordable(size))
    if len(data) != size or (crc and crc != zlib.crc32(data)):
        raise ValueError("a chunk does not match its size or checksum")
    return data


def _decompress(name: bytes, data: memoryview, size: int) -> memoryview:
    if name not in _DECOMPRESSORS:
        raise ValueError(f"a chunk has the unknown compression {name!r}")
    try:
        with _DECOMPRESSORS[name](io.BytesIO(data), "rb") as stream:
            # A read of zstandard's ends with a frame, and a chunk may have several.
            return memoryview(io.BufferedReader(stream).read(size))
    except (RuntimeError, EOFError, zstandard.ZstdError):
        raise ValueError("a chunk does not decompress") from None


def _affordable(size: int) -> int:
    if size > MAX_RECORD_BYTES:
        raise ValueError(f"a record takes {size} bytes, and the limit is {MAX_RECORD_BYTES}")
    if size > _LARGE_BYTES:
        require_headroom(size)
    return size


def _stream(content: bytes | memoryview) -> ReadDataStream:
    return ReadDataStream(io.BytesIO(content))
