"""Turns messages into frames: those of both versions of the format, and the images of a bag.

Each function raises ValueError for what is malformed.
"""

import functools
import struct
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from framelane.lane.internal import encode_meta
from framelane.memory.layout import MAX_ARRAYS, ArraySpec
from framelane.recording.format import FRAME, IMAGE, SCHEMAS, Contents, checked, field_of
from framelane.recording.ros_images import Unsupported, from_compressed_image, from_image

_NIL = msgspec.msgpack.encode(None)
_NO_OUTLINE = msgspec.Raw()
_Unsigned = Annotated[int, msgspec.Meta(ge=0)]


class _Version1Array(msgspec.Struct):
    name: str | None
    dtype: str
    shape: tuple[int, ...]
    data: memoryview


class _Version1Frame(msgspec.Struct, kw_only=True):
    seq: _Unsigned
    epoch: _Unsigned
    dropped: _Unsigned
    timestamp_ns: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
    meta: msgspec.Raw
    value: msgspec.Raw = _NO_OUTLINE
    arrays: Annotated[list[_Version1Array], msgspec.Meta(max_length=MAX_ARRAYS)]


_version_1 = msgspec.msgpack.Decoder(_Version1Frame)


def decode_version_1(data: memoryview) -> Contents:
    try:
        frame = _version_1.decode(data)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"a frame is malformed: {str(error)[:200]}") from None
    specs = tuple(ArraySpec(a.name, a.dtype, a.shape) for a in frame.arrays)
    outline, meta = bytes(frame.value) or None, bytes(frame.meta)
    parts = checked(specs, [a.data for a in frame.arrays], outline, None if meta == _NIL else meta)
    return Contents(frame.seq, frame.epoch, frame.dropped, frame.timestamp_ns, *parts)


def decode_version_2(data: memoryview, images: Mapping[str, memoryview]) -> Contents:
    """`images` has the Image messages of the same time, by topic."""
    frame = _deserialize(data, FRAME)
    specs, arrays = [], []
    for array in frame.arrays:
        name = array.name if frame.is_named else None
        specs.append(ArraySpec(name, array.dtype, tuple(array.shape.tolist())))
        if not array.image_topic:
            elements = getattr(array, field_of(array.dtype))
        elif array.image_topic in images:
            elements = _deserialize(images[array.image_topic], IMAGE).data
        else:
            raise Unsupported(f"frames whose pictures on {array.image_topic[:250]} are missing")
        arrays.append(_bytes_of(elements))
    outline, meta = frame.outline_msgpack.tobytes(), frame.meta_msgpack.tobytes()
    parts = checked(tuple(specs), arrays, outline or None, meta or None)
    return Contents(frame.seq, frame.epoch, frame.dropped, frame.timestamp_ns, *parts)


def decode_image(data: memoryview, kind: str, seq: int) -> Contents:
    image = _deserialize(data, kind)
    pixels, pix_fmt = (from_image if kind == IMAGE else from_compressed_image)(image)
    meta = {"frame_id": image.header.frame_id[:1000]} | ({"pix_fmt": pix_fmt} if pix_fmt else {})
    spec, stamp = ArraySpec(None, pixels.dtype.name, pixels.shape), image.header.stamp
    parts = checked((spec,), [_bytes_of(pixels)], None, encode_meta(meta))
    return Contents(seq, 0, 0, stamp.sec * 1_000_000_000 + stamp.nanosec, *parts)


def _bytes_of(array: Any) -> memoryview:
    dense = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return dense.reshape(-1).view(np.uint8).data


def _deserialize(data: memoryview, kind: str) -> Any:
    """Its arrays are views of `data`. The schema is ours, and never one that a file brings."""
    store, errors = _typestore()
    try:
        return store.deserialize_cdr(data, kind)
    except errors:
        raise ValueError(f"a message is not a whole {kind}") from None


@functools.cache
def _typestore() -> tuple[Any, tuple[type[Exception], ...]]:
    from rosbags.serde import SerdeError
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

    store = get_typestore(Stores.EMPTY)
    for name, schema in SCHEMAS.items():
        store.register(get_types_from_msg(schema, name))
    return store, (SerdeError, ValueError, IndexError, AssertionError, struct.error)
