"""What marks an MCAP file as a recording, its schemas, and a frame as it is read from one.

Files outlive releases: any change to a schema needs a new VERSION.
"""

import struct
from typing import NamedTuple

import msgspec

from framelane.errors import LimitExceeded, ProtocolError
from framelane.lane.internal import MAX_META_BYTES, checked_notes
from framelane.memory.layout import ArraySpec, Layout, layout_of

PROFILE = "ros2"
VERSION = "2"
VERSION_KEY = "framelane.version"
LANE_KEY = "framelane.lane"
MACHINE_KEY = "framelane.machine"
MAX_RECORD_BYTES = 1 << 32  # What the mcap library reads by default.
MAX_FRAME_BYTES = MAX_RECORD_BYTES - (16 << 20)  # The rest is for meta and the others in its chunk.

# The starts of the MCAP records of each chunk. The mcap library is slow, and copies arrays.
RECORD_HEAD = struct.Struct("<BQ")  # The opcode, and the length of what follows.
MESSAGE_HEAD = struct.Struct("<HIQQ")  # The channel, the sequence, log and publish time.
CHUNK_HEAD = struct.Struct("<QQQII")  # First and last time, size, CRC, and the codec's name length.
CHUNK_INDEX = struct.Struct("<QQQQI")  # First and last time, offset, length, the size of a map.
INDEX_OFFSET = struct.Struct("<HQ")  # An entry of that map: a channel, and its Message Index.
LENGTH = struct.Struct("<Q")

Piece = bytes | bytearray | memoryview

FRAME = "framelane_msgs/msg/Frame"
IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"

# An array's elements are in the one of these fields that has their type, and otherwise in u8.
ELEMENT_FIELDS = {
    "u8": "uint8",
    "i8": "int8",
    "u16": "uint16",
    "i16": "int16",
    "u32": "uint32",
    "i32": "int32",
    "u64": "uint64",
    "i64": "int64",
    "f32": "float32",
    "f64": "float64",
}
_FIELD_BY_DTYPE = {dtype: field for field, dtype in ELEMENT_FIELDS.items()}
_FIELD_BY_DTYPE |= {"complex64": "f32", "complex128": "f64"}


def _schema(fields: str, parts: dict[str, str] | None = None) -> str:
    """In ros2msg, the types that a message uses follow it. Each of ours begins with a header."""
    used = (parts or {}) | {
        "std_msgs/Header": "builtin_interfaces/Time stamp, string frame_id",
        "builtin_interfaces/Time": "int32 sec, uint32 nanosec",
    }
    sections = [f"std_msgs/Header header, {fields}", *(f"MSG: {n}, {f}" for n, f in used.items())]
    return f"\n{'=' * 80}\n".join(sections).replace(", ", "\n") + "\n"


SCHEMAS = {
    FRAME: _schema(
        "uint64 seq, uint64 epoch, uint64 dropped, int64 timestamp_ns, bool is_named, "
        "framelane_msgs/Array[] arrays, framelane_msgs/Scalar[] scalars, "
        "framelane_msgs/Scalar[] meta, uint8[] outline_msgpack, uint8[] meta_msgpack",
        {
            "framelane_msgs/Array": "string name, string dtype, string image_topic, "
            "uint64[] shape, " + ", ".join(f"{t}[] {f}" for f, t in ELEMENT_FIELDS.items()),
            "framelane_msgs/Scalar": "float64 number, string name, string text",
        },
    ),
    IMAGE: _schema(
        "uint32 height, uint32 width, string encoding, uint8 is_bigendian, uint32 step, "
        "uint8[] data"
    ),
    COMPRESSED_IMAGE: _schema("string format, uint8[] data"),
}


def field_of(dtype: str) -> str:
    return _FIELD_BY_DTYPE.get(dtype, "u8")


class Channel(NamedTuple):
    topic: str
    type: str
    """The name of its schema."""
    encoding: str
    metadata: dict[str, str]


class Contents(NamedTuple):
    seq: int
    epoch: int
    dropped: int
    timestamp_ns: int
    layout: Layout
    notes: msgspec.Raw | None
    """The `meta` for its draft. It includes the outline of a nested value."""
    arrays: list[memoryview]
    """The bytes of each array that is not empty."""


class RecordedFrame(NamedTuple):
    lane: str
    time_ns: int
    """When it was published."""
    contents: Contents


def checked(
    specs: tuple[ArraySpec, ...],
    arrays: list[memoryview],
    outline: bytes | None,
    encoded_meta: bytes | None,
) -> tuple[Layout, msgspec.Raw | None, list[memoryview]]:
    """The last fields of Contents. Raises ValueError unless they are within a lane's limits."""
    try:
        layout = layout_of(specs, outline is not None)
        if len(encoded_meta or b"") > MAX_META_BYTES:
            raise LimitExceeded(f"meta takes more than {MAX_META_BYTES} bytes")
        notes = checked_notes(layout, outline, encoded_meta)
    except (RecursionError, LimitExceeded, ProtocolError) as error:
        raise ValueError(f"a frame is malformed: {str(error)[:200]}") from None
    if any(len(array) != spec.nbytes for array, spec in zip(arrays, specs, strict=True)):
        raise ValueError("an array's bytes do not match its shape")
    return layout, notes, [array for array in arrays if array]
