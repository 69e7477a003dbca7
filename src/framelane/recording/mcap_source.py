"""Reads the frames of a recording in one pass, with no index, so that a cut file reads too."""

import io
import os
import platform
import stat
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import lz4.frame  # type: ignore[import-untyped]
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
    LENGTH,
    MACHINE_KEY,
    MAX_RECORD_BYTES,
    MESSAGE_HEAD,
    PROFILE,
    RECORD_HEAD,
    VERSION,
    VERSION_KEY,
    RecordedFrame,
    decode_frame,
)

_NEEDED = {Opcode.HEADER, Opcode.CHANNEL, Opcode.MESSAGE, Opcode.CHUNK, Opcode.STATISTICS}
_LONG_DOUBLES = {"float128", "complex256"}  # The same bytes are other numbers on another CPU.
_LARGE_BYTES = 64 << 20
_DECOMPRESSORS = {b"lz4": lz4.frame.open, b"zstd": zstandard.open}  # Other tools add compression.


class Recording:
    """An open recording. Iterating over it gives its frames, each time from the first."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lane: int | None = None
        self._machine = platform.machine()
        self._messages = 0
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise self._error("is a folder, a pipe or a device, not a recording")
            self._file = path.open("rb")
        except OSError as error:
            raise self._error(f"cannot be read: {error.strerror}") from None
        self._size = self._file.seek(0, os.SEEK_END)
        self._file.seek(max(self._size - len(MCAP0_MAGIC), 0))
        self.is_finished = self._size > len(MCAP0_MAGIC) and self._file.read() == MCAP0_MAGIC

    @property
    def share_read(self) -> float:
        return self._file.tell() / self._size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[RecordedFrame]:
        """Raises RecordingError on reaching damage, and at the end if there was no frame."""
        self._check_magic()
        self._messages = frames = 0
        try:
            for opcode, content in self._records():
                if (frame := self._interpret(opcode, content)) is not None:
                    self._check_types(frame)
                    frames += 1
                    yield frame
        except (ValueError, struct.error, McapError) as error:
            cause = error if isinstance(error, ValueError) else "a record is too short"
            raise self._error(f"is damaged after {frames} frames: {cause}") from None
        except OSError as error:
            raise self._error(f"cannot be read: {error.strerror}") from None
        if frames == 0:
            raise self._error(
                "holds no frame" if self.is_finished else "was cut short before its first frame"
            )

    def _check_magic(self) -> None:
        self._file.seek(0)
        if not (magic := self._file.read(len(MCAP0_MAGIC))):
            raise self._error("is empty")
        if not MCAP0_MAGIC.startswith(magic):
            raise self._error(
                "is not an MCAP recording. For a video, use: framelane pub LANE VIDEO"
            )

    def _records(self) -> Iterator[tuple[int, memoryview]]:
        """Those that are needed, with each chunk replaced by the records in it."""
        while (left := self._size - self._file.tell() - RECORD_HEAD.size) >= 0:
            opcode, length = RECORD_HEAD.unpack(self._file.read(RECORD_HEAD.size))
            if opcode == Opcode.FOOTER:
                return
            if opcode == 0 or length > left:  # A power cut may leave zeros at the end.
                break
            if opcode not in _NEEDED:
                self._file.seek(length, os.SEEK_CUR)
                continue
            content = memoryview(self._file.read(_affordable(length)))
            yield from _records_in(content) if opcode == Opcode.CHUNK else [(opcode, content)]
        if self.is_finished:
            raise ValueError("a record has an impossible type or length")

    def _interpret(self, opcode: int, content: memoryview) -> RecordedFrame | None:
        match opcode:
            case Opcode.MESSAGE:
                self._messages += 1
                channel, _, time_ns, _ = MESSAGE_HEAD.unpack_from(content)
                if channel == self._lane:
                    return decode_frame(time_ns, content[MESSAGE_HEAD.size :])
            case Opcode.HEADER if records.Header.read(_stream(content)).profile != PROFILE:
                raise self._error("is an MCAP file, but not one that framelane recorded")
            case Opcode.CHANNEL:
                self._consider(records.Channel.read(_stream(content)))
            case Opcode.STATISTICS:
                # No CRC covers an opcode, and a chunk with a damaged one is skipped.
                if (
                    count := records.Statistics.read(_stream(content)).message_count
                ) > self._messages:
                    raise ValueError(f"its summary counts {count}")
        return None

    def _consider(self, channel: records.Channel) -> None:
        if (version := channel.metadata.get(VERSION_KEY)) is None:
            return
        if version != VERSION:
            raise self._error(
                f"has version {version[:20]} of the recording format, and this framelane reads "
                f"version {VERSION}. Upgrade framelane."
            )
        if self._lane not in (None, channel.id):
            raise self._error("holds several lanes. Filter it down to one topic.")
        self._lane = channel.id
        self._machine = channel.metadata.get(MACHINE_KEY, self._machine)

    def _check_types(self, frame: RecordedFrame) -> None:
        is_foreign = self._machine != platform.machine()
        if is_foreign and any(spec.dtype in _LONG_DOUBLES for spec in frame.layout.specs):
            raise self._error(
                f"holds long doubles of {self._machine[:20]}, which this CPU would misread. Play "
                "it on that kind of machine."
            )

    def _error(self, predicate: str) -> RecordingError:
        return RecordingError(f'"{self.path}" {predicate}')


def _records_in(chunk: memoryview) -> Iterator[tuple[int, memoryview]]:
    _, _, size, crc, name_length = CHUNK_HEAD.unpack_from(chunk)
    name_end = CHUNK_HEAD.size + name_length
    (stored,) = LENGTH.unpack_from(chunk, name_end)
    rest = chunk[name_end + LENGTH.size :][:stored]
    if name_length:
        rest = _decompress(bytes(chunk[CHUNK_HEAD.size : name_end][:20]), rest, _affordable(size))
    if len(rest) != size or (crc and crc != zlib.crc32(rest)):
        raise ValueError("a chunk does not match its size or checksum")
    while rest:
        opcode, length = RECORD_HEAD.unpack_from(rest)
        end = RECORD_HEAD.size + length
        if end > len(rest):
            raise ValueError("a record is longer than its chunk")
        yield opcode, rest[RECORD_HEAD.size : end]
        rest = rest[end:]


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


def _stream(content: memoryview) -> ReadDataStream:
    return ReadDataStream(io.BytesIO(content))
