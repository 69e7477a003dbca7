"""The element types that a frame can hold, under their NumPy and DLPack names."""

from dataclasses import dataclass
from typing import Any

import numpy as np

_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}


@dataclass(frozen=True, eq=False)
class ElementType:
    name: str
    itemsize: int
    dlpack_code: int | None  # None for long doubles, which DLPack lacks.
    numpy: np.dtype[Any] | None  # None for bfloat16 and float8, which NumPy lacks.

    @property
    def code(self) -> int:
        """In a layout. That of a long double is the one of its shorter kin."""
        return _CODES[self.storage.kind] if self.dlpack_code is None else self.dlpack_code

    @property
    def storage(self) -> np.dtype[Any]:
        """A NumPy type that carries these bits unchanged."""
        return np.dtype(f"u{self.itemsize}") if self.numpy is None else self.numpy

    def require_numpy(self) -> np.dtype[Any]:
        if self.numpy is not None:
            return self.numpy
        try:
            import ml_dtypes
        except ImportError:
            raise TypeError(
                f"NumPy has no {self.name}. Take the array through DLPack, as in "
                "torch.from_dlpack(frame), or run: pip install ml-dtypes"
            ) from None
        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
        return dtype


def _all_types() -> list[ElementType]:
    types = [ElementType(t.name, t.itemsize, None, t) for t in map(np.dtype, "gG")]
    types += [
        ElementType(t.name, t.itemsize, _CODES[t.kind], t) for t in map(np.dtype, "?bhilBHILefdFD")
    ]
    types.append(ElementType("bfloat16", 2, 4, None))
    float8 = ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
    types += [ElementType(f"float8_{n}", 1, code, None) for code, n in enumerate(float8, start=7)]
    return types


BY_NAME = {t.name: t for t in _all_types()}
_BY_NUMPY = {t.numpy: t for t in BY_NAME.values() if t.numpy is not None}
BY_CODE = {(t.code, t.itemsize): t for t in BY_NAME.values()}
_BY_DLPACK = {(t.code, 8 * t.itemsize): t for t in BY_NAME.values() if t.dlpack_code is not None}


def element_type(dtype: Any) -> ElementType:
    """Look up a type's name, or its NumPy, torch, CuPy or JAX object."""
    if isinstance(dtype, np.dtype) and dtype in _BY_NUMPY:  # NumPy is slow to spell a name.
        return _BY_NUMPY[dtype]
    if dtype is None:
        raise TypeError('a dtype is needed, such as "uint8"')
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    name = dtype if isinstance(dtype, str) and dtype in BY_NAME else np.dtype(dtype).name
    if name not in BY_NAME:
        raise TypeError(
            f"arrays hold numbers or booleans, not {np.dtype(dtype)}. "
            "Send text in meta, and records as a dict of arrays."
        )
    return BY_NAME[name]


def dlpack_element_type(code: int, bits: int, lanes: int) -> ElementType:
    if lanes != 1 or (code, bits) not in _BY_DLPACK:
        raise TypeError(
            f"the DLPack type with code {code}, {bits} bits and {lanes} lanes is not supported. "
            "View the array as uint8 first."
        )
    return _BY_DLPACK[code, bits]
