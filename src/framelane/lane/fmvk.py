"""The FMVK format: a 40-byte header, and one buffer of pixels that is overwritten in place.

While our writer overwrites the pixels, the reserved word holds a mark. Other producers leave that
word alone or keep anything in it, so a mark is a checksum of the `seq` and timestamp beside it:
chance does not make one, and one that a killed writer left ends with any producer's next frame.
"""

import contextlib
import struct
import threading
import time
import zlib
from typing import Any, NamedTuple

import numpy as np

from framelane import _native
from framelane._native import RegionFile
from framelane._signals import call_locked
from framelane.errors import Error, LimitExceeded, ProtocolError, Timeout
from framelane.lane.address import Address
from framelane.lane.frame import Draft, Frame
from framelane.memory.layout import Layout, layout_for

_START, _MAGIC = 1 << 20, b"FMVK"
_HEADER = struct.Struct("<4sIIIIIIIq")
_VERSION, _RGBA8 = 1, 0
_SHAPE_AT, _STRIDE_AT, _SEQ_AT, _TIMESTAMP_AT = 8, 16, 24, 32
_PIXELS_AT = _START + _HEADER.size
_LAST_SEQ = (1 << 32) - 1

_WATCH_S = 0.1  # How long a producer under another kernel has to show that it is at work.
_CHECK_FILE_EVERY_S = 0.25
_SAME_SEQ_WAIT_S = 0.1


class Header(NamedTuple):
    width: int
    height: int
    stride: int
    seq: int
    timestamp_ns: int


class FrameId(NamedTuple):
    """`seq` alone does not tell frames apart, since each producer counts from 1."""

    seq: int
    timestamp_ns: int


def copy_header(file: RegionFile) -> bytes:
    offsets = range(_START, _PIXELS_AT, 8)
    return struct.pack("<5Q", *(_native.load_word(file.address_of(at)) for at in offsets))


def frame_id(raw: bytes) -> FrameId:
    *_, seq, _, stamp = _HEADER.unpack(raw)
    return FrameId(seq, stamp)


def is_overwriting(raw: bytes) -> bool:
    """Whether our writer has begun to replace the pixels of the header's frame."""
    *_, seq, reserved, stamp = _HEADER.unpack(raw)
    return bool(reserved == _mark(seq, stamp))


def is_stamping(raw: bytes) -> bool:
    """Whether our writer has replaced the pixels, and has yet to store their `seq`."""
    *_, seq, reserved, _ = _HEADER.unpack(raw)
    return bool(reserved == _mark(seq))


def _mark(*numbers: int) -> int:
    """Far from the values that the word is likely to hold, such as 0, 1 and all ones."""
    checksum = zlib.crc32(struct.pack(f"<{len(numbers)}q", *numbers))
    return 0x80000000 | checksum >> 2


def parse_header(raw: bytes, region_size: int) -> Header:
    """The pixels of the result lie within the region. Raises ProtocolError otherwise."""
    magic, version, width, height, stride, pixel_format, seq, _, stamp = _HEADER.unpack(raw)
    if magic != _MAGIC:
        fault = f"the magic {magic.hex()}. Check that no other program uses the region."
    elif version != _VERSION:
        fault = f"version {version}. Use a producer of version {_VERSION}."
    elif pixel_format != _RGBA8:
        fault = f"pixel format {pixel_format}. Have the producer write RGBA8, which is {_RGBA8}."
    elif width == 0 or height == 0 or stride < 4 * width:
        fault = f"{width}x{height} pixels with a stride of {stride} bytes. Check the producer."
    elif (end := _PIXELS_AT + (height - 1) * stride + 4 * width) > region_size:
        fault = (
            f"{width}x{height} pixels that end at byte {end} of a region of {region_size}. "
            "Give the ivshmem device a larger size."
        )
    else:
        return Header(width, height, stride, seq, stamp)
    raise ProtocolError(f"the FMVK header has {fault}")


def write_frame(file: RegionFile, header: Header, pixels_address: int) -> None:
    """In the order that existing producers keep. The pixels are dense."""

    def store(offset: int, layout: str, *values: int | bytes) -> None:
        word = int.from_bytes(struct.pack(layout, *values), "little")
        _native.store_word(file.address_of(_START + offset), word)

    old = frame_id(copy_header(file))
    store(_SEQ_AT, "<II", old.seq, _mark(old.seq, old.timestamp_ns))
    store(_SHAPE_AT, "<II", header.width, header.height)
    store(_STRIDE_AT, "<II", header.stride, _RGBA8)
    store(0, "<4sI", _MAGIC, _VERSION)
    _native.copy(file.address_of(_PIXELS_AT), pixels_address, header.height * header.stride)
    store(_SEQ_AT, "<II", old.seq, _mark(old.seq))  # The next store would end the first mark.
    store(_TIMESTAMP_AT, "<q", header.timestamp_ns)
    store(_SEQ_AT, "<II", header.seq, 0)


class FmvkDraft(Draft):
    __slots__ = ()

    def publish(self, stream: Any = None) -> int:
        if (writer := self._writer) is None:
            raise self._finished()
        if self.meta is not None:
            raise ValueError('the FMVK format has no room for meta. Use an "ivshmem:" lane.')
        return call_locked(writer._fmvk.showing, self._publish_and_show, writer, stream)

    def _publish_and_show(self, writer: Any, stream: Any) -> int:
        seq = super().publish(stream)
        writer._fmvk.show(writer._core, self, seq)
        return seq

    def __exit__(self, *exc_info: object) -> None:
        try:
            if self._writable and exc_info[0] is None:
                self.publish()
        finally:
            self.discard()


class FmvkOutput:
    """The format's one buffer is always on show. So frames are made in an ordinary pool that no
    reader joins, and each is copied out when it is whole.
    """

    def __init__(self, address: Address) -> None:
        self.showing = threading.RLock()
        self._address = address
        self._file = RegionFile(address, True)

    def open_core(self, max_bytes: int) -> _native.WriterCore:
        if self._file.is_in_use(True):
            before = copy_header(self._file)
            time.sleep(_WATCH_S)
            if copy_header(self._file) != before:
                raise self._file.taken()
        return _native.WriterCore.open_fmvk(self._file, max_bytes)

    def check(self, layout: Layout) -> Layout:
        spec = None if layout.is_dict else layout.specs[0]
        if spec is None or spec.dtype != "uint8" or spec.shape[2:] != (4,) or 0 in spec.shape:
            several = "a nested value" if layout.is_nested else "named arrays"
            found = several if spec is None else f"{spec.shape} {spec.dtype}"
            raise ValueError(
                f"an FMVK frame is (height, width, 4) uint8, not {found}. Convert it to RGBA, or "
                'use an "ivshmem:" lane.'
            )
        if (needed := _PIXELS_AT + layout.size) > self._file.size:
            raise LimitExceeded(
                f"this frame needs a region of {needed} bytes, but lane {self._address} has "
                f"{self._file.size}. Give the ivshmem device a larger size."
            )
        return layout

    def show(self, core: _native.WriterCore, draft: Draft, seq: int) -> None:
        core.wait_for_gpu(None)
        if not core.is_open:
            raise core.ending()
        height, width, _ = draft.shape
        stamp = time.monotonic_ns() if draft.timestamp_ns is None else int(draft.timestamp_ns)
        header = Header(width, height, 4 * width, (seq - 1) % _LAST_SEQ + 1, stamp)
        write_frame(self._file, header, draft._held().address)


class FmvkInput:
    """Copies frames out on the thread that asks for one. Nothing shows whether a producer lives."""

    def __init__(self, address: Address, core: _native.ReaderCore) -> None:
        self._address = address
        self._core = core
        self._lock = threading.RLock()
        self._file: RegionFile | None = None
        self._file_due = 0.0
        self._failure: Error | None = None
        self._active = time.monotonic()
        self._ready: Frame | None = None
        self._received = self._dropped = 0
        self._seq = 0  # Of the frame copied last.
        self._done_with = FrameId(0, 0)  # The last frame that was copied, or found overwritten.
        self._same_seq_header: bytes | None = None
        self._same_seq_due = 0.0
        self._epoch = 0
        self._faulty_header: bytes | None = None

    def wait_for_header(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._find_file() is None:
            if time.monotonic() >= deadline:
                cause = RegionFile.explain_absence(self._address) or (
                    f"no live writer uses {self._address.path}. Start it, or resume its machine, "
                    "and check that both sides have the same ivshmem device."
                )
                raise Timeout(f"could not join lane {self._address} within {seconds:g} s: {cause}")
            time.sleep(0.02)

    def pause_s(self) -> float:
        """Until the next look: short after a frame, and longer the longer it has been quiet."""
        return min(max((time.monotonic() - self._active) / 16, 50e-6), 5e-3)

    def is_ready(self) -> bool:
        """Only a copy shows whether a frame is usable, so one is made and kept for `take`."""
        if self._core.ending() is not None:  # In a fork, the lock may be held for good.
            return True
        try:
            call_locked(self._lock, self._refresh)
        except Error as error:
            self._failure = type(error)(f"lane {self._address}: {error}")
        return self._ready is not None or self._failure is not None

    def take(self) -> Frame | None:
        if (ending := self._core.ending() or self._failure) is not None:
            raise type(ending)(str(ending))
        return call_locked(self._lock, self._take_ready)

    def timed_out(self, timeout: float | None) -> Timeout:
        return Timeout(f"no frame came on lane {self._address} within {timeout} s")

    def stats(self) -> dict[str, Any]:
        """The fields of ReaderStats that the core does not know."""
        file = None
        if self._core.ending() is None:
            with contextlib.suppress(Error):
                file = call_locked(self._lock, self._find_file)
        has_news = file is not None and self._is_news(copy_header(file))
        return {
            "mode": "latest",
            "attached": file is not None,
            "received": self._received,
            "dropped": self._dropped,
            "unread": int(has_news or self._ready is not None),
        }

    def close(self) -> None:
        self._file = self._ready = None

    def _take_ready(self) -> Frame | None:
        frame, self._ready = self._ready, None
        if frame is not None:
            self._received += 1
            self._dropped += frame.dropped
        return frame

    def _find_file(self) -> RegionFile | None:
        if self._failure is not None:
            return None
        if (now := time.monotonic()) < self._file_due:
            return self._file
        if self._file is None or self._file.is_replaced():
            self._file = None
            is_there = RegionFile.explain_absence(self._address) is None
            if is_there and (file := RegionFile(self._address, False)).is_in_use(False):
                self._file, self._seq, self._epoch = file, 0, time.time_ns()
                self._done_with = FrameId(0, 0)
        self._file_due = now + (_CHECK_FILE_EVERY_S if self._file else 0.01)
        return self._file

    def _is_news(self, raw: bytes) -> bool:
        seq, stamp = frame_id(raw)
        if seq == 0 or is_overwriting(raw) or is_stamping(raw):
            return False
        # A producer that starts may clear the timestamp, and leave the old seq.
        return seq != self._done_with.seq or stamp not in (0, self._done_with.timestamp_ns)

    def _has_lasted(self, raw: bytes) -> bool:
        if raw != self._same_seq_header:
            self._same_seq_header, self._same_seq_due = raw, time.monotonic() + _SAME_SEQ_WAIT_S
        return time.monotonic() >= self._same_seq_due

    def _refresh(self) -> None:
        if (file := self._find_file()) is None:
            return
        raw = copy_header(file)
        if is_overwriting(raw):  # If its writer dies, the next producer may clear the mark.
            self._done_with = frame_id(raw)
        if not self._is_news(raw):
            return
        # The same seq is a new producer's, unless an old one is just about to store the next.
        if frame_id(raw).seq == self._done_with.seq and not self._has_lasted(raw):
            return
        try:
            header = parse_header(raw, file.size)
        except ProtocolError:
            # A producer that is rewriting its header gets until the next look to finish.
            if raw == self._faulty_header:
                raise
            self._faulty_header = raw
            return
        if (frame := self._copy(file, header, raw)) is not None:
            self._done_with = frame_id(raw)
            self._number(frame, header)
            self._ready = frame
            self._active = time.monotonic()

    def _copy(self, file: RegionFile, header: Header, raw: bytes) -> Frame | None:
        """None if the frame changed meanwhile. Only a second look shows an unmarked write."""
        layout = layout_for((header.height, header.width, 4), "uint8")
        lease = _native.lend_private(layout.size)
        shape, pixel = (header.height, header.width), np.dtype("u4")
        shared = _native.numpy_view(
            file, file.address_of(_PIXELS_AT), pixel, shape, (header.stride, 4), False
        )
        copy = _native.numpy_view(lease, lease.address, pixel, shape, (), True)
        np.copyto(copy, shared)
        # The first check is for a writer that would restore the header during the comparison.
        is_steady = (
            copy_header(file) == raw and np.array_equal(copy, shared) and copy_header(file) == raw
        )
        return Frame._around(lease, layout) if is_steady else None

    def _number(self, frame: Frame, header: Header) -> None:
        if header.seq <= self._seq:  # A new producer counts from 1.
            self._seq, self._epoch = 0, time.time_ns()
        frame._dropped = header.seq - self._seq - 1 if self._seq else 0
        if self._ready is not None:
            frame._dropped += self._ready.dropped + 1
        frame._seq = self._seq = header.seq
        frame._epoch = self._epoch
        frame._timestamp_ns, frame._published_ns = header.timestamp_ns, time.monotonic_ns()
