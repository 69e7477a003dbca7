"""Writes frames to an indexed MCAP file, in constant memory.

The mcap library serializes the records. Its Writer is not used, because that keeps every chunk's
index in memory until the end, and copies each frame several times.
"""

import platform
import struct
import zlib
from collections.abc import Iterator
from typing import IO

from mcap import records
from mcap.data_stream import RecordBuilder
from mcap.opcode import Opcode
from mcap.writer import MCAP0_MAGIC

from framelane import __version__
from framelane._output import OutputFile
from framelane.lane.frame import Frame
from framelane.recording.format import (
    CHUNK_HEAD,
    LENGTH,
    MACHINE_KEY,
    MESSAGE_HEAD,
    PROFILE,
    RECORD_HEAD,
    VERSION,
    VERSION_KEY,
    Piece,
    encode_frame,
)

_CHUNK_BYTES = 256 << 10
_CHANNEL_ID = 1
_CRC = struct.Struct("<I")


class McapSink:
    def __init__(self, file: OutputFile, topic: str) -> None:
        self._file = file
        metadata = {VERSION_KEY: VERSION, MACHINE_KEY: platform.machine()}
        self._channel = records.Channel(_CHANNEL_ID, topic, "msgpack", metadata, schema_id=0)
        self._waiting = bytearray()  # The messages of the next chunk.
        self._waiting_index: list[tuple[int, int]] = []  # The time and offset of each.
        self._chunk_indexes: IO[bytes] | None = None
        self._messages = self._chunks = self._first_ns = self._last_ns = 0

    def add(self, frame: Frame, time_ns: int) -> None:
        body = encode_frame(frame)
        length = MESSAGE_HEAD.size + sum(map(len, body))
        head = RECORD_HEAD.pack(Opcode.MESSAGE, length)
        head += MESSAGE_HEAD.pack(_CHANNEL_ID, frame.seq % 2**32, time_ns, time_ns)
        self._first_ns, self._last_ns = self._first_ns or time_ns, time_ns
        self._messages += 1
        self._waiting_index.append((time_ns, len(self._waiting)))
        if len(self._waiting) + length < _CHUNK_BYTES:
            self._waiting += b"".join([head, *body])
        else:
            self._write_chunk(head, *body)  # Straight from the lane's memory.

    def flush(self) -> None:
        if self._waiting_index:
            self._write_chunk()

    def finish(self) -> None:
        assert self._chunk_indexes is not None
        with self._file.naming_failures(), self._chunk_indexes:
            self.flush()
            self._file.write(_serialize(records.DataEnd(data_section_crc=0)))
            crc = 0
            for piece in self._summary(self._chunk_indexes):
                self._file.write(piece)
                crc = zlib.crc32(piece, crc)
            self._file.write(_CRC.pack(crc), MCAP0_MAGIC)

    def _write_chunk(self, *last_message: Piece) -> None:
        if self._chunks == 0:
            header = records.Header(PROFILE, f"framelane/{__version__}")
            self._file.write(MCAP0_MAGIC, _serialize(header, self._channel))
        pieces = (self._waiting, *last_message)
        start, size, crc = self._file.size, sum(map(len, pieces)), 0
        for piece in pieces:
            crc = zlib.crc32(piece, crc)
        first_ns = self._waiting_index[0][0]
        fields = CHUNK_HEAD.pack(first_ns, self._last_ns, size, crc, 0) + LENGTH.pack(size)
        head = RECORD_HEAD.pack(Opcode.CHUNK, len(fields) + size) + fields
        message_index = _serialize(records.MessageIndex(_CHANNEL_ID, self._waiting_index))
        self._file.write(head, *pieces, message_index)
        self._waiting, self._waiting_index = bytearray(), []
        self._chunks += 1
        chunk_index = records.ChunkIndex(
            chunk_start_offset=start,
            chunk_length=len(head) + size,
            compression="",
            compressed_size=size,
            uncompressed_size=size,
            message_start_time=first_ns,
            message_end_time=self._last_ns,
            message_index_offsets={_CHANNEL_ID: start + len(head) + size},
            message_index_length=len(message_index),
        )
        with self._file.naming_failures():
            self._chunk_indexes = self._chunk_indexes or self._file.open_scratch()
            self._chunk_indexes.write(_serialize(chunk_index))

    def _summary(self, chunk_indexes: IO[bytes]) -> Iterator[bytes]:
        """All that the footer's CRC covers. Each piece is written before the next is made."""
        statistics = records.Statistics(
            attachment_count=0,
            channel_count=1,
            channel_message_counts={_CHANNEL_ID: self._messages},
            chunk_count=self._chunks,
            message_count=self._messages,
            message_start_time=self._first_ns,
            message_end_time=self._last_ns,
            metadata_count=0,
            schema_count=0,
        )
        chunk_indexes.seek(0)
        groups = {
            Opcode.CHANNEL: iter([_serialize(self._channel)]),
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


def _serialize(*some: records.McapRecord) -> bytes:
    builder = RecordBuilder()
    for record in some:
        record.write(builder)
    return builder.end()  # type: ignore[no-untyped-call, no-any-return]
