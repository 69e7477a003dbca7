"""What a server and a client exchange.

Calls ride on two private lanes, and a frame's timestamp carries a tag: the call's number, and one
flag. All else goes over their socket, in MessagePack.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from framelane._native import Channel, Descriptor
from framelane.errors import Error, LimitExceeded, ProtocolError
from framelane.memory.layout import ArraySpec

MAX_IN_FLIGHT = 128
MAX_SHARED_BLOCKS = 256  # Arrays in further ones are copied.

# On a request: its meta is an Envelope. On a reply: its meta is a Failure.
FLAG = 1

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


class Failure(msgspec.Struct, frozen=True, array_like=True):
    error: Literal["RemoteError", "ServerStopped"]
    message: str
    traceback: str = ""


class _Message(msgspec.Struct, tag=True, frozen=True):
    pass


class Connect(_Message, frozen=True):
    """A client's first message."""


class Accepted(_Message, frozen=True):
    """The answer to Connect, with a socket for the lane of requests and one for that of replies."""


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


Message = Connect | Accepted | ShareBlock | DropBlock | Stopping
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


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
