"""The protocol's tensors as NumPy arrays. BYTES is an array of objects, which are text."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane.memory.layout import MAX_ARRAYS, MAX_DIMENSIONS
from framelane.serving.kserve.model import Tensor
from framelane.serving.kserve.status import Refusal, Status, too_large

Array = NDArray[Any]

_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "BYTES": np.dtype(object),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}
_ELEMENTS: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float},
    "O": {str, bytes},
}
_LENGTH = struct.Struct("<I")
_MAX_TEXTS = 65536


def check_declared(tensors: Sequence[Tensor], limit: int) -> None:
    """Before any memory is spent on them."""
    if not 1 <= len(tensors) <= MAX_ARRAYS:
        raise Refusal(f"a request has 1 to {MAX_ARRAYS} inputs")
    if len({tensor.name for tensor in tensors}) < len(tensors):
        raise Refusal("two inputs have the same name")
    size = texts = 0
    for name, datatype, shape in tensors:
        if datatype not in _DTYPES:
            raise Refusal(f'the datatype of "{name}" is not one of {", ".join(_DTYPES)}')
        if len(shape) > MAX_DIMENSIONS or any(length < 0 for length in shape):
            raise Refusal(f'the shape of "{name}" is negative, or has over {MAX_DIMENSIONS} axes')
        count = math.prod(length or 1 for length in shape)  # A 0 must not hide a huge axis.
        size += count * _DTYPES[datatype].itemsize
        texts += count * (datatype == "BYTES")
    if size > limit:
        raise too_large(limit)
    if texts > _MAX_TEXTS:
        raise Refusal(f"a request may have at most {_MAX_TEXTS} texts", Status.TOO_LARGE)


def from_bytes(tensor: Tensor, data: bytes | memoryview) -> Array:
    dtype, count = _DTYPES[tensor.datatype], math.prod(tensor.shape)
    if tensor.datatype == "BYTES":
        return from_elements(tensor, _split(tensor, data, count))
    if len(data) != count * dtype.itemsize:
        raise _misfit(tensor)
    array = np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)
    return array.reshape(tensor.shape)


def from_elements(tensor: Tensor, elements: list[Any]) -> Array:
    """They are flat, or nested as the shape is. Integers must fit their type exactly."""
    dtype = _DTYPES[tensor.datatype]
    for length in tensor.shape[1:]:
        if elements and all(type(row) is list and len(row) == length for row in elements):
            elements = [element for row in elements for element in row]
    if len(elements) != math.prod(tensor.shape):
        raise _misfit(tensor)
    if not set(map(type, elements)) <= _ELEMENTS[dtype.kind]:
        raise _misfit(tensor)
    if dtype.kind in "iu" and elements:
        bounds = np.iinfo(dtype)
        if min(elements) < bounds.min or max(elements) > bounds.max:
            raise _misfit(tensor)
    try:
        if tensor.datatype == "BYTES":
            elements = [(e.encode() if type(e) is str else e).decode() for e in elements]
        with np.errstate(over="ignore"):
            return np.array(elements, dtype).reshape(tensor.shape)
    except UnicodeError:
        raise Refusal(f'"{tensor.name}" is not UTF-8 text. Send other bytes as UINT8.') from None
    except OverflowError:
        raise _misfit(tensor) from None


def describe(name: str, array: Array) -> dict[str, Any]:
    if array.dtype not in _DATATYPES:
        raise Refusal(f'output "{name}" is {array.dtype}, which cannot be sent', Status.INTERNAL)
    return {"name": name, "datatype": _DATATYPES[array.dtype], "shape": list(array.shape)}


def to_bytes(array: Array) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    texts = [text.encode() for text in array.flat]
    return b"".join(_LENGTH.pack(len(text)) + text for text in texts)


def _split(tensor: Tensor, data: bytes | memoryview, count: int) -> list[bytes]:
    texts: list[bytes] = []
    end = 0
    while len(texts) < count and (start := end + _LENGTH.size) <= len(data):
        end = start + _LENGTH.unpack_from(data, end)[0]
        texts.append(bytes(data[start:end]))
    if end != len(data):
        raise _misfit(tensor)
    return texts


def _misfit(tensor: Tensor) -> Refusal:
    name, datatype, shape = tensor
    return Refusal(f'the data of "{name}" is not {datatype} of shape {list(shape)}')
