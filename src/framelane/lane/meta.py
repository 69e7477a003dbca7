"""A frame's `meta` on the wire: MessagePack. Nothing is pickled."""

from typing import Any

import msgspec
import numpy as np

from framelane import _native
from framelane.errors import LimitExceeded, ProtocolError

MAX_META_BYTES = _native.MAX_NOTE_SIZE

_SCALARS = frozenset([str, int, float, bool, bytes, type(None)])
UNDECODABLE = msgspec.DecodeError, ValueError, TypeError, RecursionError, OverflowError


def _plain(value: object) -> object:
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, np.bool_ | np.integer | np.str_ | np.bytes_) and value.dtype.kind != "m":
        return value.item()
    raise TypeError(
        f"meta holds JSON-like data, bytes and real NumPy scalars, not {type(value).__name__}. "
        "Send arrays in a dict frame."
    )


_encoder = msgspec.msgpack.Encoder(enc_hook=_plain)
_decoder = msgspec.msgpack.Decoder()


def encode_meta(meta: object) -> bytes:
    """Refuses meta that would not arrive whole. A msgspec.Raw must have been checked already."""
    try:
        encoded = _encoder.encode(meta)
    except OverflowError:
        raise ValueError("integers in meta must fit in 64 bits") from None
    except RecursionError:
        raise ValueError("meta contains itself, or is nested too deeply") from None
    except UnicodeEncodeError:
        raise ValueError("text in meta must be valid Unicode. Send it as bytes.") from None
    if len(encoded) > MAX_META_BYTES:
        raise LimitExceeded(
            f"meta takes {len(encoded)} bytes, and the limit is {MAX_META_BYTES}. "
            "Send large data as an array in a dict frame."
        )
    if type(meta) is dict:  # The usual flat dict needs no decoding.
        for key in meta:
            if type(key) is not str or type(meta[key]) not in _SCALARS:
                _require_readable(encoded)
                break
    elif type(meta) not in _SCALARS and type(meta) is not msgspec.Raw:
        _require_readable(encoded)
    return encoded


def _require_readable(encoded: bytes) -> None:
    try:
        as_read = _encoder.encode(_decoder.decode(encoded))
    except UNDECODABLE as error:
        raise ValueError(
            f"no reader could decode this meta ({error}). Use strings or numbers as keys, and "
            "JSON-like data or bytes as values."
        ) from None
    # Of equal keys, decoding keeps one entry. Everything else keeps its encoded size.
    if len(as_read) < len(encoded):
        raise ValueError(
            "two keys of a dict in meta are equal once encoded, as a UUID, date or enum and its "
            "string are, so readers would lose an entry. Give that dict keys of one type."
        )


def decode_meta(encoded: bytes) -> Any:
    try:
        return _decoder.decode(encoded)
    except UNDECODABLE as error:
        raise ProtocolError(f"the writer sent malformed meta: {error}") from None
