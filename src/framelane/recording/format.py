"""What marks an MCAP file as a recording, and a frame as one of its messages.

Files outlive releases: a new field may be added here, and any other change needs a new VERSION.
"""

import struct
from typing import Annotated, NamedTuple

import msgspec

from framelane.errors import LimitExceeded, ProtocolError
from framelane.lane.frame import Frame
from framelane.lane.internal import (
    MAX_META_BYTES,
    checked_notes,
    encoded_meta_of,
    layout_of_frame,
    outline_of,
    raw_arrays,
)
from framelane.memory.layout import MAX_ARRAYS, ArraySpec, Layout, layout_of

PROFILE = "framelane"
VERSION_KEY = "framelane.version"
VERSION = "1"
MACHINE_KEY = "framelane.machine"
MAX_RECORD_BYTES = 1 << 32  # What the mcap library reads by default.
MAX_FRAME_BYTES = MAX_RECORD_BYTES - (4 << 20)  # The rest is for meta and the others in its chunk.

# The starts of the MCAP records that hold arrays. The mcap library would copy those several times.
RECORD_HEAD = struct.Struct("<BQ")  # The opcode, and the length of what follows.
MESSAGE_HEAD = struct.Struct("<HIQQ")  # The channel, the sequence, log and publish time.
CHUNK_HEAD = struct.Struct("<QQQII")  # First and last time, size, CRC, and the codec's name length.
LENGTH = struct.Struct("<Q")

Piece = bytes | bytearray | memoryview

_NO_META = msgspec.msgpack.encode(None)
_NO_OUTLINE = msgspec.Raw()
_NO_BYTES = memoryview(b"")


class _Array(msgspec.Struct):
    name: str | None
    dtype: str
    shape: tuple[int, ...]
    data: memoryview


class _Message(msgspec.Struct, kw_only=True, omit_defaults=True):
    seq: int
    epoch: int
    dropped: int
    timestamp_ns: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
    meta: msgspec.Raw
    value: msgspec.Raw = _NO_OUTLINE
    arrays: Annotated[list[_Array], msgspec.Meta(max_length=MAX_ARRAYS)]


class RecordedFrame(NamedTuple):
    time_ns: int
    """When it was published."""
    timestamp_ns: int
    meta: msgspec.Raw | None
    """For its draft. It includes the outline of a nested value."""
    layout: Layout
    arrays: list[memoryview]
    """The bytes of each array that is not empty."""


_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(_Message)


def encode_frame(frame: Frame) -> list[Piece]:
    """The message, in pieces. The large ones are views of the frame, which is on the host."""
    if frame.nbytes > MAX_FRAME_BYTES:
        raise LimitExceeded(
            f"frame {frame.seq} takes {frame.nbytes} bytes, and a recording holds frames of up to "
            f"{MAX_FRAME_BYTES}. Split it."
        )
    specs, contents = layout_of_frame(frame).specs, iter(raw_arrays(frame))
    # The writer's own bytes go in. Reading .meta first refuses those that would spoil the message.
    meta = msgspec.Raw(_NO_META if frame.meta is None else encoded_meta_of(frame) or b"")
    outline = outline_of(frame)
    message = _Message(
        seq=frame.seq,
        epoch=frame.epoch,
        dropped=frame.dropped,
        timestamp_ns=frame.timestamp_ns,
        meta=meta,
        value=_NO_OUTLINE if outline is None else msgspec.Raw(outline),
        arrays=[],
    )
    # Each map ends with an empty value, whose header is swapped for one with the true length.
    pieces: list[Piece] = [_encoder.encode(message)[:-1] + struct.pack(">BH", 0xDC, len(specs))]
    for spec in specs:
        head = _encoder.encode(_Array(*spec, _NO_BYTES))[:-2]
        pieces.append(head + struct.pack(">BI", 0xC6, spec.nbytes))
        if spec.nbytes:
            pieces.append(next(contents))
    return pieces


def decode_frame(time_ns: int, data: memoryview) -> RecordedFrame:
    """Raises ValueError for anything that is not a frame within a lane's limits."""
    try:
        message = _decoder.decode(data)
        specs = tuple(ArraySpec(a.name, a.dtype, a.shape) for a in message.arrays)
        outline, encoded_meta = bytes(message.value) or None, bytes(message.meta)
        layout = layout_of(specs, outline is not None)
        if len(message.meta) > MAX_META_BYTES:
            raise LimitExceeded(f"meta takes more than {MAX_META_BYTES} bytes")
        meta = checked_notes(layout, outline, None if encoded_meta == _NO_META else encoded_meta)
    except (msgspec.DecodeError, RecursionError, LimitExceeded, ProtocolError) as error:
        raise ValueError(f"a frame is malformed: {str(error)[:200]}") from None
    if any(len(a.data) != s.nbytes for a, s in zip(message.arrays, layout.specs, strict=True)):
        raise ValueError("an array's bytes do not match its shape")
    arrays = [array.data for array in message.arrays if array.data]
    return RecordedFrame(time_ns, message.timestamp_ns, meta, layout, arrays)
