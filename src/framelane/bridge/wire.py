"""The bridge's Zenoh keys, and what it puts in queries and replies.

A stream carries one writer's frames to one importer. The importer holds a liveliness token for it,
and asks for it with numbered queries, called pulls. The exporter answers each pull with a bounded
number of pieces, and sends nothing unasked: that is the back-pressure.

A piece is a reply, with a message as its attachment and array bytes as its payload. The first pull
gets Hello, and End comes last. Between them, Frames holds the small frames that were waiting, or
begins one large frame, which More continues.

An exporter holds a token for each lane that it offers, by which an importer's patterns find it.
"""

import functools
import unicodedata
import urllib.parse
from typing import Annotated, Literal, TypeVar

import msgspec
import zenoh

from framelane.errors import LimitExceeded, ProtocolError
from framelane.lane.internal import MAX_META_BYTES
from framelane.memory.layout import ArraySpec, Layout, layout_of

VERSION = 3
PIECE_BYTES = 256 << 10  # Small enough to stay in the cache through Zenoh's copies.
PIECE_FRAMES = 64
PULL_BYTES = 4 << 20
PULL_PIECES = 128  # Fewer than Zenoh queues for a query, so that a slow reader blocks no link.
OPEN_PULLS = {"lossless": 3, "latest": 2}
# Zenoh keeps a timer for each query until it expires, answered or not. So pulls must expire, and
# the exporter finishes each long before that.
PULL_TIMEOUT_S = 20.0
PULL_HOLD_S = 2.0
MAX_MESSAGE_BYTES = 2 * MAX_META_BYTES + PIECE_BYTES
MAX_MATCHED_LANES = 256  # For one command. Each takes threads and descriptors.
ALL_OFFERS = "framelane/*/offers/*"

_MAGIC = b"framelane"
_PREFIX = _MAGIC + bytes([VERSION])
_T = TypeVar("_T")

Mode = Literal["lossless", "latest"]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Nanoseconds = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Reason = Annotated[str, msgspec.Meta(max_length=1000)]


class Pull(msgspec.Struct, array_like=True):
    stream: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    number: _Count
    mode: Mode


class _Piece(msgspec.Struct, array_like=True, tag=True):
    number: _Count  # Counts through the stream, so that a lost piece shows.


class Hello(_Piece):
    clock_ns: _Nanoseconds


class Refusal(_Piece):
    reason: _Reason


class Head(msgspec.Struct, array_like=True, gc=False):
    layout: bytes
    meta: Annotated[bytes, msgspec.Meta(max_length=MAX_META_BYTES)] | None
    timestamp_ns: _Nanoseconds
    dropped: _Count
    is_default_timestamp: bool  # Only then is it known to be on the exporter's clock.
    outline: Annotated[bytes, msgspec.Meta(max_length=MAX_META_BYTES)] | None = None  # If nested.


class Frames(_Piece):
    """Its payload has their arrays, one after another and without padding."""

    heads: Annotated[list[Head], msgspec.Meta(min_length=1, max_length=PIECE_FRAMES)]


class More(_Piece):
    """The next bytes of a large frame."""


class Idle(_Piece):
    """Finishes a pull while no frame comes."""


class End(_Piece):
    failure: _Reason | None  # None when the writer closed its lane.


Piece = Hello | Refusal | Frames | More | Idle | End

_encoder = msgspec.msgpack.Encoder()
_pull_decoder = msgspec.msgpack.Decoder(Pull)
_piece_decoder: msgspec.msgpack.Decoder[Piece] = msgspec.msgpack.Decoder(Piece)


def frames_key(name: str) -> str:
    return f"{_lane_key(name)}/frames"


def stream_key(name: str, stream: str) -> str:
    return f"{_lane_key(name)}/streams/{stream}"


def offer_key(name: str, offer: str) -> str:
    return f"{_lane_key(name)}/offers/{offer}"


def offered_name(key: str) -> str | None:
    """The inverse of `offer_key`. None for a key that it cannot have made."""
    name = urllib.parse.unquote(key.removeprefix("framelane/").partition("/")[0])
    return name if key == offer_key(name, key.rpartition("/")[2]) else None


def _lane_key(name: str) -> str:
    """Quoted, so that a name is never a wildcard or a path."""
    return "framelane/" + urllib.parse.quote(unicodedata.normalize("NFC", name), safe="")


def encode(message: Pull | Piece) -> bytes:
    return _PREFIX + _encoder.encode(message)


def decode_pull(data: zenoh.ZBytes | None) -> Pull:
    return _decode(_pull_decoder, data)


def decode_piece(data: zenoh.ZBytes | None) -> Piece:
    return _decode(_piece_decoder, data)


def _decode(decoder: msgspec.msgpack.Decoder[_T], data: zenoh.ZBytes | None) -> _T:
    encoded = b"" if data is None else data.to_bytes()
    if not encoded.startswith(_PREFIX):
        if encoded.startswith(_MAGIC) and len(encoded) > len(_MAGIC):
            raise ProtocolError(
                f"the bridges speak versions {VERSION} and {encoded[len(_MAGIC)]} of the payload. "
                "Install the same framelane on both sides."
            )
        raise ProtocolError("the other side is not a framelane bridge")
    try:
        return decoder.decode(encoded[len(_PREFIX) :])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ProtocolError(f"a message is malformed: {str(error)[:200]}") from None


@functools.lru_cache(maxsize=256)
def encode_layout(layout: Layout) -> bytes:
    return _encoder.encode(layout.specs)


def is_one_numpy_array(layout: Layout) -> bool:
    """Then `.array` has all the bytes, and is several times quicker than `raw_arrays`."""
    return not layout.is_dict and layout.nbytes > 0 and layout.specs[0].element.numpy is not None


@functools.lru_cache(maxsize=256)
def decode_layout(encoded: bytes, is_nested: bool) -> Layout:
    """Raises ValueError for anything that is not a layout within the limits."""
    try:
        return layout_of(msgspec.msgpack.decode(encoded, type=tuple[ArraySpec, ...]), is_nested)
    except (msgspec.DecodeError, LimitExceeded) as error:
        raise ValueError(str(error)) from None
