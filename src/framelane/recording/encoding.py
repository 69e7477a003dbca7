"""A frame as ROS 2 messages in CDR, in pieces, of which the large ones are views of the frame.

Every library that writes CDR copies the arrays. All that depends only on a frame's layout is
encoded once. CDR aligns each number to its size, counted from after a message's first four bytes.
"""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from framelane._native import cdr_scalars, numpy_view
from framelane.errors import LimitExceeded
from framelane.lane.frame import Frame
from framelane.lane.internal import (
    encoded_meta_of,
    layout_of_frame,
    lease_of,
    notes_of,
    outline_of,
    published_ns_of,
    template_of_frame,
)
from framelane.lane.values import ArrayAt
from framelane.memory.dtypes import BY_NAME
from framelane.memory.layout import Layout
from framelane.picture import partial_yuv_shapes
from framelane.recording.format import ELEMENT_FIELDS, MAX_FRAME_BYTES, Piece, field_of
from framelane.recording.ros_images import image_format_of

_BYTE = np.dtype(np.uint8)
_MAX_PLANS = 64
_BELIEVABLE_NS = 10_000_000_000
_LITTLE_ENDIAN_CDR = b"\0\1\0\0"
_START = struct.Struct("<4sII")  # That, and the header's stamp.
_NUMBERS = struct.Struct("<QQQq")
_COUNT = struct.Struct("<I")
_NONE = _COUNT.pack(0)
_PADDING = [bytes(size) for size in range(8)]

# A channel, the message's size, and its pieces.
Message = tuple[int, int, list[Piece]]


class _Cdr:
    """The constant bytes of a message, which are cut off wherever something else goes between."""

    def __init__(self, lane: str) -> None:
        self.offset = _START.size - len(_LITTLE_ENDIAN_CDR)
        self._bytes = bytearray()
        self.text(lane)

    def align(self, size: int) -> None:
        self._add(_PADDING[-self.offset % size])

    def number(self, code: str, value: int) -> None:
        self.align(struct.calcsize(code))
        self._add(struct.pack(f"<{code}", value))

    def text(self, text: str) -> None:
        encoded = text.encode(errors="replace") + b"\0"
        self.number("I", len(encoded))
        self._add(encoded)

    def cut(self, gap: int) -> bytes:
        piece, self._bytes = bytes(self._bytes), bytearray()
        self.offset += gap
        return piece

    def _add(self, data: bytes) -> None:
        self._bytes += data
        self.offset += len(data)


class _Plan(NamedTuple):
    """A slice is an array's part of the frame's slot."""

    images: list[tuple[int, int, bytes, slice]]  # A channel, a size, and what precedes the pixels.
    before_numbers: bytes
    arrays: list[tuple[bytes, slice]]  # With what precedes the elements.
    after_arrays: bytes
    offset: int  # At which that ends.


class FrameEncoder:
    """For one lane in one file.

    `image_channel` gives the channel and topic for the pictures of an array's name, or None.
    """

    def __init__(
        self, lane: str, channel: int, image_channel: Callable[[str | None], tuple[int, str] | None]
    ) -> None:
        self._lane, self._channel, self._image_channel = lane, channel, image_channel
        self._plans: dict[tuple[Layout, str], _Plan] = {}

    def encode(self, frame: Frame, time_ns: int) -> list[Message]:
        """An Image for each picture, and then the Frame. `frame` is on the host."""
        # Reading .meta refuses a writer's bytes that would spoil the message.
        layout, meta = layout_of_frame(frame), frame.meta
        pix_fmt = meta.get("pix_fmt") if type(meta) is dict else None
        key = layout, pix_fmt if type(pix_fmt) is str else ""
        plan = self._plans.get(key) or self._plan(*key)
        images, before_numbers, inline, after_arrays, offset = plan
        seconds, nanoseconds = divmod(_stamp_of(frame, time_ns), 1_000_000_000)
        start = _START.pack(_LITTLE_ENDIAN_CDR, seconds & 0xFFFF_FFFF, nanoseconds)
        lease = lease_of(frame)
        slot = numpy_view(lease, lease.address, _BYTE, (layout.size,), (), False).data
        numbers = _NUMBERS.pack(frame.seq, frame.epoch, frame.dropped, frame.timestamp_ns)
        pieces: list[Piece] = [start, before_numbers, numbers]
        for before, part in inline:
            pieces += before, slot[part]
        end = _encode_end(frame, meta, offset, layout.is_nested)
        pieces += after_arrays, end
        messages: list[Message] = []
        for channel, size, before, part in images:
            messages.append((channel, size, [start, before, slot[part]]))
        messages.append((self._channel, len(_LITTLE_ENDIAN_CDR) + offset + len(end), pieces))
        return messages

    def _plan(self, layout: Layout, pix_fmt: str) -> _Plan:
        if layout.nbytes > MAX_FRAME_BYTES:
            raise LimitExceeded(
                f'a frame of lane "{self._lane}" takes {layout.nbytes} bytes, and a recording '
                f"holds frames of up to {MAX_FRAME_BYTES}. Split it."
            )
        images, arrays = [], []
        cdr = _Cdr(self._lane)
        cdr.align(8)
        before_numbers = cdr.cut(_NUMBERS.size)
        cdr.number("B", layout.is_dict)
        cdr.number("I", len(layout.specs))
        partial = partial_yuv_shapes(pix_fmt, layout.specs)
        for spec, at in zip(layout.specs, layout.offsets, strict=True):
            part = slice(at, at + spec.nbytes)
            picture = image_format_of(spec, "" if spec.shape in partial else pix_fmt)
            place = self._image_channel(spec.name) if picture else None
            for text in (spec.name or "", spec.dtype, place[1] if place else ""):
                cdr.text(text)
            cdr.number("I", len(spec.shape))
            for length in spec.shape:
                cdr.number("Q", length)
            own_field = field_of(spec.dtype) if spec.nbytes and not place else None
            for field, dtype in ELEMENT_FIELDS.items():
                itemsize = BY_NAME[dtype].itemsize
                cdr.number("I", spec.nbytes // itemsize if field == own_field else 0)
                if field == own_field:
                    cdr.align(itemsize)
                    arrays.append((cdr.cut(spec.nbytes), part))
            if picture and place:
                image = _Cdr(self._lane)
                image.number("I", picture.height)
                image.number("I", picture.width)
                image.text(picture.encoding)
                image.number("B", 0)
                image.number("I", spec.nbytes // spec.shape[0])
                image.number("I", spec.nbytes)
                before = image.cut(spec.nbytes)
                size = len(_LITTLE_ENDIAN_CDR) + image.offset
                images.append((place[0], size, before, part))
        cdr.align(4)
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        plan = _Plan(images, before_numbers, arrays, cdr.cut(0), cdr.offset)
        self._plans[layout, pix_fmt] = plan
        return plan


def _stamp_of(frame: Frame, time_ns: int) -> int:
    """Its timestamp in Unix time if it is on a clock that we know, and otherwise `time_ns`."""
    stamp = frame.timestamp_ns
    if abs(age := published_ns_of(frame) - stamp) < _BELIEVABLE_NS:
        return time_ns - age
    return stamp if abs(time_ns - stamp) < _BELIEVABLE_NS else time_ns


def _encode_end(frame: Frame, meta: Any, offset: int, is_nested: bool) -> bytes:
    """The fields that follow the arrays, from `offset`, which is a multiple of 4.

    The Scalars are for people to plot and read. The exact values are in the MessagePack.
    """
    scalars = outline = _NONE
    if is_nested:
        scalars = cdr_scalars(template_of_frame(frame), offset, ArrayAt)
        data = outline_of(frame) or b""
        outline = _COUNT.pack(len(data)) + data + _PADDING[-len(data) % 4]
    if meta is None:
        return scalars + _NONE + outline + _NONE
    encoded = (encoded_meta_of(frame) if is_nested else notes_of(frame)) or b""
    readable = cdr_scalars(meta, offset + len(scalars), ArrayAt)
    return b"".join((scalars, readable, outline, _COUNT.pack(len(encoded)), encoded))
