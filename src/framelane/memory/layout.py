"""Where a frame's arrays lie in its slot: dense, in order, and aligned."""

import contextlib
import functools
import json
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from framelane import _native
from framelane.errors import LimitExceeded
from framelane.memory.dtypes import BY_CODE, BY_NAME, ElementType, element_type

MAX_ARRAYS = _native.MAX_ARRAYS
MAX_DIMENSIONS = _native.MAX_DIMENSIONS
ALIGNMENT = _native.ALIGNMENT  # What CUDA libraries assume. JAX copies anything less aligned.
_LONGEST = 1 << 62

_native.load_numpy()

Shape = SupportsIndex | Sequence[SupportsIndex]
Path = tuple[Any, ...]  # The keys and indices that lead to a part of a value.


class ArraySpec(NamedTuple):
    name: str | None  # None for a frame that is one array.
    dtype: str
    shape: tuple[int, ...]

    @property
    def element(self) -> ElementType:
        return BY_NAME[self.dtype]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element.itemsize


class Layout(_native.Layout):
    """Raises ValueError, or LimitExceeded. native/protocol/arrays.h has the limits."""

    def __init__(self, specs: tuple[ArraySpec, ...], is_nested: bool = False) -> None:
        self.specs = specs
        self.is_nested = is_nested  # An outline then says where the arrays go. See lane/values.py.
        # Whether the arrays have names, as those of a nested value do.
        self.is_dict = is_nested or len(specs) != 1 or specs[0].name is not None
        arrays = []
        for name, dtype, shape in specs:
            if name is None and self.is_dict:
                raise ValueError("each array of a frame needs a name of its own")
            if (element := BY_NAME.get(dtype)) is None:
                raise ValueError(f"unknown dtype {dtype[:40]!r}")
            lengths = [max(-_LONGEST, min(length, _LONGEST)) for length in shape]
            arrays.append(((name or "").encode(), element.code, element.itemsize, lengths))
        super().__init__(arrays, [spec.element.numpy for spec in specs], self.is_dict, is_nested)
        self.indices = {spec.name: i for i, spec in enumerate(specs) if spec.name is not None}
        self.nbytes = sum(spec.nbytes for spec in specs)
        self.offsets = self._offsets()


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


layout_of = functools.lru_cache(maxsize=256)(Layout)


@functools.lru_cache(maxsize=256)
def decode_layout(encoded: bytes) -> Layout:
    """Of a frame that a reader has found."""
    arrays, is_dict, is_nested = _native.parse_layout(encoded)
    return layout_of(
        tuple(
            ArraySpec(name.decode() if is_dict else None, BY_CODE[code, size].name, tuple(shape))
            for name, code, size, shape in arrays
        ),
        is_nested,
    )


def spell_path(path: Path) -> str:
    """As in ["info"]["when"] or [0][3]."""
    keys = (json.dumps(k[:80], ensure_ascii=False) if isinstance(k, str) else k for k in path)
    return "".join(f"[{key}]" for key in keys).encode(errors="backslashreplace").decode()


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Makes an error say which part of a value it is about."""
    try:
        yield
    except Exception as error:
        if path and len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{spell_path(path)}: {error.args[0]}",)
        elif path:
            error.add_note(f"This is about {spell_path(path)}.")
        raise


def layout_at(paths: Sequence[Path], specs: tuple[ArraySpec, ...], is_nested: bool) -> Layout:
    """Like `layout_of`, but an error about one array names its path."""
    try:
        return layout_of(specs, is_nested)
    except (ValueError, LimitExceeded) as error:
        failure = error
    for path, spec in zip(paths, specs, strict=True):
        with naming(path):
            Layout((spec,))
    raise failure


def as_shape(shape: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape if hasattr(shape, "__len__") else [shape]))
    except TypeError:
        raise TypeError(f"a shape is a tuple of integers, not {shape!r}") from None


def as_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"arrays are named by strings, not by {type(name).__name__}")
    return str.__str__(name)  # A plain str, also for the members of a string enum.


def layout_for(shape: Shape | Mapping[str, tuple[Shape, Any]], dtype: Any) -> Layout:
    """The layout of one array, or of a dict of `name: (shape, dtype)`."""
    if not isinstance(shape, Mapping):
        return layout_of((_spec(None, shape, dtype),))
    if dtype is not None or any(not isinstance(v, Sequence) or len(v) != 2 for v in shape.values()):
        raise TypeError('named arrays are given as {"name": (shape, dtype), ...}, and nothing else')
    specs = []
    for name, pair in shape.items():
        try:
            specs.append(_spec(as_name(name), *pair))
        except TypeError:
            with naming((name,)):
                raise
    return layout_at([(name,) for name in shape], tuple(specs), False)


def _spec(name: str | None, shape: Any, dtype: Any) -> ArraySpec:
    element = element_type(dtype)
    if isinstance(dtype, str | np.dtype) and dtype not in BY_NAME and not np.dtype(dtype).isnative:
        raise TypeError(
            f'arrays are in native byte order. Ask for "{element.name}", and .view("{dtype}") it.'
        )
    return ArraySpec(name, element.name, as_shape(shape))
