"""What a server and a client exchange.

Calls ride on two private lanes, and a frame's timestamp carries a tag: the call's number, two
flags and its timeout. A request with a negative one cancels that number. All else goes over
their socket, in MessagePack.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from framelane._native import Channel, Descriptor
from framelane.errors import Error, LimitExceeded, ProtocolError
from framelane.memory.layout import ArraySpec

MAX_IN_FLIGHT = 128
MAX_SHARED_BLOCKS = 256  # Arrays in further ones are copied.

# On a request: its meta is an Envelope. On a reply: its meta is a Failure.
FLAG = 1
NUMBER = (1 << 32) - 2  # The bits of a call's number, which is even.
WRAPPED = 1 << 32  # The value is a lone scalar, and travels in a tuple.
_TIMEOUT_SHIFT, _TIMEOUT_UNIT_NS = 33, 100_000
# Each call in flight may be cancelled, and so may each whose reply is on its way.
REQUEST_DEPTH = 3 * MAX_IN_FLIGHT
_SCALARS = (str, int, float, complex, type(None))

_BlockId = Annotated[int, Meta(ge=1, lt=1 << 32)]
_Int64 = Annotated[int, Meta(ge=-(1 << 62), le=1 << 62)]


class Reference(msgspec.Struct, frozen=True, array_like=True):
    """Where an array lies in a block that the client has shared."""

    block: int
    offset: _Int64
    strides: tuple[_Int64, ...]


class Envelope(msgspec.Struct, frozen=True, array_like=True):
    """Describes a request with arrays outside its frame. Those without a reference are in it."""

    specs: tuple[ArraySpec, ...]
    references: tuple[Reference | None, ...]
    meta: msgspec.Raw
    outline: bytes | None = None


class Failure(msgspec.Struct, frozen=True, array_like=True):
    error: Literal["RemoteError", "ServerStopped", "Timeout", "LimitExceeded"]
    message: str = ""
    traceback: str = ""
    type_name: str = ""


class _Message(msgspec.Struct, tag=True, frozen=True):
    pass


class Connect(_Message, frozen=True):
    """A client's first message."""


class Accepted(_Message, frozen=True):
    """The answer to Connect, with a socket for the lane of requests and one for that of replies."""

    now_ns: int = 0  # On the server's monotonic clock.
    calls_to_keep_busy: Annotated[int, Meta(ge=1, le=MAX_IN_FLIGHT)] = 1


class ShareBlock(_Message, frozen=True):
    """Comes with the descriptor of a client's Memory."""

    id: _BlockId
    size: Annotated[int, Meta(ge=1, le=1 << 62)]
    offset: Annotated[int, Meta(ge=0, le=1 << 62)]
    gpu_uuid: Annotated[bytes, Meta(min_length=16, max_length=16)] | None


class DropBlock(_Message, frozen=True):
    id: _BlockId


class Stopping(_Message, frozen=True):
    """The server takes no more calls. It still answers those that are running."""


class Profile(_Message, frozen=True):
    """From a server to a process of its own, with the socket of a profiler."""

    interval_us: float | None
    gpu: bool


Message = Connect | Accepted | ShareBlock | DropBlock | Stopping | Profile
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def is_scalar(value: Any) -> bool:
    """NumPy's numbers are arrays."""
    return isinstance(value, _SCALARS) and not isinstance(value, np.number)


def timeout_bits(seconds: float) -> int:
    """Rounded up, so that the server never gives up before the client. 0 beyond a day."""
    return int(seconds * 1e9 / _TIMEOUT_UNIT_NS + 1) << _TIMEOUT_SHIFT if seconds < 86_400 else 0


def timeout_ns_in(tag: int) -> int:
    return (tag >> _TIMEOUT_SHIFT) * _TIMEOUT_UNIT_NS


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(received: object) -> Message | None:
    """None for a message of the lanes' own protocol."""
    if not isinstance(received, bytes):
        return None
    try:
        return _decoder.decode(received)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ProtocolError(f"the peer sent a malformed message: {str(error)[:200]!r}") from None


def send(channel: Channel, message: Message, fds: Sequence[int] = ()) -> bool:
    """False when there is no room now. A peer that has gone shows in `receive`."""
    return channel.send(encode(message), list(fds))


def receive(channel: Channel) -> tuple[Message | None, list[Descriptor]] | None:
    """None when nothing is waiting. Raises EOFError at the peer's end, or the peer's refusal."""
    received = channel.receive()
    return None if received is None else (decode(received[0]), received[1])


def refuse(channel: Channel, error: Error) -> None:
    """Tell the peer why it is being dropped."""
    channel.refuse(str(error).encode(errors="backslashreplace"), isinstance(error, LimitExceeded))


def afresh(error: Exception) -> Exception:
    """A copy to raise. A kept error that was raised itself would keep its callers' frames."""
    return type(error)(str(error))
