"""The messages and layouts of native/protocol, spelled out a second time, with any values."""

import struct
from typing import NamedTuple

import msgspec

from framelane.serving import wire

VERSION = 2
_HEADER = struct.Struct("<8sIIII")
_SERVICE_TYPE = 10
FIFO, LATEST = 0, 1
ACCESS_DENIED, PROTOCOL_ERROR = 7, 10


class Join(NamedTuple):
    features: int = 0
    token: int = 1
    pid: int = 1
    latency_us: int = 0
    mode: int = FIFO
    depth: int = 2
    max_held: int = 4
    reserved: int = 0
    name: bytes = b"faulty"
    share: bytes = b""


class Welcome(NamedTuple):
    features: int = 0
    start: int = 0
    flags: int = 0
    reserved: int = 0
    gpu_uuid: bytes = b""


class Refusal(NamedTuple):
    kind: int
    text: bytes = b""

    @property
    def reason(self):
        return self.text.rstrip(b"\0").decode()


class AddBlock(NamedTuple):
    id: int
    is_on_host: int
    size: int


class DropBlocks(NamedTuple):
    count: int
    ids: bytes

    @classmethod
    def of(cls, *ids):
        return cls(len(ids), struct.pack(f"<{len(ids)}I", *ids))


class GotBlocks(NamedTuple):
    total: int


class HeldBackBlocks(NamedTuple):
    reserved: int = 0


class Inquiry(NamedTuple):
    reserved: int = 0


class Introduction(NamedTuple):
    state: int = 0
    name: bytes = b"faulty"


class Progress(NamedTuple):
    reserved: int = 0


_FORMATS = {
    Join: "<4Q4I264s128s",
    Welcome: "<2Q2I16s",
    Refusal: "<I508s",
    AddBlock: "<IIQ",
    DropBlocks: "<I252s",
    GotBlocks: "<Q",
    HeldBackBlocks: "<Q",
    Inquiry: "<Q",
    Introduction: "<Q264s",
    Progress: "<Q",
}
_TYPES = dict(zip(_FORMATS, [*range(8), 11, 12], strict=True))


def packet_of(kind, fixed, rest=b"", *, versions=(VERSION, VERSION)):
    oldest, newest = versions
    return _HEADER.pack(b"FRAMLANE", newest, oldest, kind, len(fixed)) + fixed + rest


def service_packet(fields):
    return packet_of(_SERVICE_TYPE, b"", msgspec.msgpack.encode(fields))


def encode(message, *, padding=b"", **header):
    if isinstance(message, bytes):
        return message
    if isinstance(message, msgspec.Struct):
        return service_packet(message)
    fixed = struct.pack(_FORMATS[type(message)], *message) + padding
    return packet_of(_TYPES[type(message)], fixed, **header)


def decode(packet):
    *_, kind, size = _HEADER.unpack_from(packet)
    if kind == _SERVICE_TYPE:
        return wire.decode(packet[_HEADER.size + size :])
    (body,) = (body for body in _TYPES if _TYPES[body] == kind)
    return body(*struct.unpack_from(_FORMATS[body], packet, _HEADER.size))


def layout_bytes(*arrays, is_named=False):
    """Each array is a shape, or a name, a DLPack code, an item's size and a shape."""
    encoded = struct.pack("<HHI", len(arrays), is_named, 0)
    for array in arrays:
        name, code, size, shape = array if isinstance(array, tuple) else (b"", 1, 1, array)
        encoded += struct.pack(f"<BBHI{len(shape)}q", code, size, len(shape), len(name), *shape)
        encoded += name
    return encoded
