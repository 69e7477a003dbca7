"""The FMVK format: a 40-byte header, and one buffer of pixels that is overwritten in place.

While our writer overwrites the pixels, the reserved word holds a mark. Other producers leave that
word alone or keep anything in it, so a mark is a checksum of the `seq` and timestamp beside it:
chance does not make one, and one that a killed writer left ends with any producer's next frame.
"""

import struct
import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from framelane import _native
from framelane.errors import ProtocolError
from framelane.link.vm.window import FMVK_MAGIC, START, Window

_HEADER = struct.Struct("<4sIIIIIIIq")
_VERSION, _RGBA8 = 1, 0
_SHAPE_AT, _STRIDE_AT, _SEQ_AT, _TIMESTAMP_AT = 8, 16, 24, 32
PIXELS_AT = START + _HEADER.size
LAST_SEQ = (1 << 32) - 1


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


def copy_header(window: Window) -> bytes:
    offsets = range(START, PIXELS_AT, 8)
    return struct.pack("<5Q", *(_native.load_word(window.word_at(at)) for at in offsets))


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
    if magic != FMVK_MAGIC:
        fault = f"the magic {magic.hex()}. Check that no other program uses the region."
    elif version != _VERSION:
        fault = f"version {version}. Use a producer of version {_VERSION}."
    elif pixel_format != _RGBA8:
        fault = f"pixel format {pixel_format}. Have the producer write RGBA8, which is {_RGBA8}."
    elif width == 0 or height == 0 or stride < 4 * width:
        fault = f"{width}x{height} pixels with a stride of {stride} bytes. Check the producer."
    elif (end := PIXELS_AT + (height - 1) * stride + 4 * width) > region_size:
        fault = (
            f"{width}x{height} pixels that end at byte {end} of a region of {region_size}. "
            "Give the ivshmem device a larger size."
        )
    else:
        return Header(width, height, stride, seq, stamp)
    raise ProtocolError(f"the FMVK header has {fault}")


def pixels_of(window: Window, header: Header) -> NDArray[np.uint32]:
    """The shared pixels, each as one number."""
    shape, strides = (header.height, header.width), (header.stride, 4)
    place = window.word_at(PIXELS_AT)
    return _native.numpy_view(window.memory, place, np.dtype(np.uint32), shape, strides, False)


def write_frame(window: Window, header: Header, pixels_address: int) -> None:
    """In the order that existing producers keep. The pixels are dense."""

    def store(offset: int, layout: str, *values: int | bytes) -> None:
        word = int.from_bytes(struct.pack(layout, *values), "little")
        _native.store_word(window.word_at(START + offset), word)

    old = frame_id(copy_header(window))
    store(_SEQ_AT, "<II", old.seq, _mark(old.seq, old.timestamp_ns))
    store(_SHAPE_AT, "<II", header.width, header.height)
    store(_STRIDE_AT, "<II", header.stride, _RGBA8)
    store(0, "<4sI", FMVK_MAGIC, _VERSION)
    _native.copy(window.word_at(PIXELS_AT), pixels_address, header.height * header.stride)
    store(_SEQ_AT, "<II", old.seq, _mark(old.seq))  # The next store would end the first mark.
    store(_TIMESTAMP_AT, "<q", header.timestamp_ns)
    store(_SEQ_AT, "<II", header.seq, 0)
