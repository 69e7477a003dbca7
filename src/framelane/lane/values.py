"""Nested values: dicts, lists and tuples of arrays and scalars. Nothing is pickled.

The arrays go into the slot, named by their paths. The rest is the value's outline, in MessagePack.
Its scalars change with each frame, so it is no part of the layout, which both sides cache. It goes
in front of `meta`, behind its size, and the two together are called notes here.

In an outline, scalars and dicts stand for themselves. The others are ["list", *items],
["tuple", *items], ["complex", real, imaginary] and ["array", index], with indices counting from 0.
A dict of nothing but arrays under text keys needs no outline.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from framelane.errors import LimitExceeded, ProtocolError
from framelane.lane.meta import MAX_META_BYTES, UNDECODABLE
from framelane.memory.layout import MAX_ARRAYS, ArraySpec, Layout, Path, layout_at, spell_path
from framelane.memory.source import Source, describe_at

MAX_DEPTH = 32

_SIZE = struct.Struct("<I")
_PLAIN = frozenset([float, bool, type(None)])
_SCALARS = _PLAIN | {int, str}
_INTEGERS = range(-(2**63), 2**64)

_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder()


class Flattened:
    """A dict, list or tuple, taken apart. Whatever is no container or scalar counts as an array."""

    __slots__ = ("_items", "arrays", "names", "outline", "paths")

    def __init__(self, value: Any) -> None:
        self.arrays: list[Any] = []
        self.paths: list[Path] = []
        self.names: list[str] = []
        self.outline: bytes | None = None
        self._items = 0
        outline = self._outline_of_container(value, (), "")
        if len(self.arrays) > MAX_ARRAYS:
            raise LimitExceeded(
                f"a frame holds at most {MAX_ARRAYS} arrays, not {len(self.arrays)}. Stack some "
                "of them."
            )
        is_flat = type(outline) is dict and self._items == len(self.arrays)
        if not is_flat or list(outline) != self.names:
            self.outline = _encoder.encode(outline)
            self.names = _distinct(self.names)

    def describe(self, stream: object) -> tuple[list[Source], Layout]:
        """An error about one array names its path."""
        sources = [describe_at(p, a, stream) for p, a in zip(self.paths, self.arrays, strict=True)]
        specs = tuple(
            ArraySpec(name, source.element.name, source.shape)
            for name, source in zip(self.names, sources, strict=True)
        )
        return sources, layout_at(self.paths, specs, self.outline is not None)

    def _outline_of_container(self, value: Any, path: Path, prefix: str) -> Any:
        if len(path) >= MAX_DEPTH:
            raise _too_deep(path)
        self._items += len(value)
        if self._items > MAX_META_BYTES:  # Each takes a byte at least.
            raise _too_large(f"{self._items} or more")
        is_dict = not isinstance(value, (list, tuple))
        pairs: Iterable[tuple[Any, Any]] = value.items() if is_dict else enumerate(value)
        arrays, paths, names = self.arrays, self.paths, self.names
        outline = {}
        for key, item in pairs:
            if is_dict and not (type(key) is str and key.isascii()):
                key = _as_key(key, path)
            kind = type(item)
            if kind is np.ndarray or (role := role_of(kind, item)) == "array":
                outline[key] = "array", len(arrays)
                arrays.append(item)
                paths.append((*path, key))
                names.append(f"{prefix}{key}")
            elif role == "scalar":
                outline[key] = item if kind in _PLAIN else _as_scalar(item, (*path, key))
            else:
                outline[key] = self._outline_of_container(item, (*path, key), f"{prefix}{key}/")
        if is_dict:
            return outline
        return ["list" if isinstance(value, list) else "tuple", *outline.values()]


def is_container(value: object) -> bool:
    return isinstance(value, (dict, list, tuple, Mapping))


def role_of(kind: type, item: object) -> str:
    """What a part of a value is: "scalar", "container" or "array"."""
    if kind in _SCALARS:
        return "scalar"
    if isinstance(item, (int, float, complex, str)):
        # NumPy's numbers keep their type, as arrays with no dimension.
        return "array" if isinstance(item, np.number) else "scalar"
    return "container" if is_container(item) else "array"


def _as_key(key: object, path: Path) -> str | int:
    if isinstance(key, bool) or not isinstance(key, (str, int, np.integer)):
        place = f"{spell_path(path)}: " if path else ""
        raise TypeError(f"{place}keys are text or integers, not {type(key).__name__}: {key!r:.80}")
    plain: str | int = _as_scalar(key if isinstance(key, str) else int(key), (*path, key))
    return plain


def _as_scalar(item: Any, path: Path) -> Any:
    """Members of enums and other subclasses arrive as their plain values."""
    if isinstance(item, int):
        if (number := int(item)) not in _INTEGERS:
            raise ValueError(f"{spell_path(path)}: integers must fit in 64 bits")
        return number
    if isinstance(item, str):
        try:
            return str.encode(item).decode()
        except UnicodeEncodeError:
            raise ValueError(f"{spell_path(path)}: text must be valid Unicode") from None
    return float(item) if isinstance(item, float) else ("complex", item.real, item.imag)


def _distinct(names: list[str]) -> list[str]:
    """Paths such as ["a/b"] and ["a"]["b"] are spelled alike. The later gets its index too."""
    if len(set(names)) == len(names):
        return names
    taken: dict[str, None] = {}
    for index, name in enumerate(names):
        while name in taken:
            name += f"#{index}"
        taken[name] = None
    return list(taken)


def _too_deep(path: Path) -> ValueError:
    return ValueError(
        f"{spell_path(path)}: the value contains itself, or is nested more than {MAX_DEPTH} deep"
    )


def _too_large(size: object) -> LimitExceeded:
    return LimitExceeded(
        f"the keys, scalars and meta of this value take {size} bytes, and the limit is "
        f"{MAX_META_BYTES}. Send large data as arrays."
    )


def join_notes(outline: bytes | None, encoded_meta: bytes | None) -> bytes | None:
    if outline is None:
        return encoded_meta
    notes = _SIZE.pack(len(outline)) + outline + (encoded_meta or b"")
    if len(notes) > MAX_META_BYTES:
        raise _too_large(len(notes))
    return notes


def split_notes(layout: Layout, notes: bytes | None) -> tuple[bytes | None, bytes | None]:
    """The outline and the encoded meta."""
    if not layout.is_nested:
        return None, notes
    end = _SIZE.size + int.from_bytes((notes or b"")[: _SIZE.size], "little")
    if notes is None or end > len(notes):
        raise _malformed("its outline is cut short")
    return notes[_SIZE.size : end], notes[end:] or None


class ArrayAt(NamedTuple):
    """Stands for one of the layout's arrays in a template."""

    position: int


def template_of(layout: Layout, notes: bytes | None) -> Any:
    """The value with an ArrayAt for each array. It is shared, so it must not be changed.

    Raises:
        ProtocolError: the outline is malformed, or does not match the layout.
    """
    if layout.is_nested:
        return _parse(layout, notes)
    return _flat_template(layout) if layout.is_dict else ArrayAt(0)


@functools.lru_cache(maxsize=32)
def _flat_template(layout: Layout) -> dict[str, ArrayAt]:
    return {name: ArrayAt(index) for name, index in layout.indices.items()}


@functools.lru_cache(maxsize=32)  # A frame is often asked for one item after another.
def _parse(layout: Layout, notes: bytes | None) -> Any:
    try:
        outline = _decoder.decode(split_notes(layout, notes)[0] or b"")
    except UNDECODABLE as error:
        raise _malformed(str(error)[:200]) from None
    indices = itertools.count()
    template = _checked(outline, indices, 0)
    if type(template) not in (dict, list, tuple):
        raise _malformed("it is no dict, list or tuple")
    if next(indices) != len(layout.specs):
        raise _malformed("its outline does not match its arrays")
    return template


def _checked(outline: Any, indices: Iterator[int], depth: int) -> Any:
    if type(outline) in _SCALARS:
        return outline
    match outline:
        case ["array", index] if type(index) is int and index == next(indices):
            return ArrayAt(index)
        case ["complex", float(real), float(imaginary)]:
            return complex(real, imaginary)
        case _ if depth >= MAX_DEPTH:
            raise _malformed("it is nested too deeply")
        case dict() if all(type(key) in (str, int) for key in outline):
            return {key: _checked(item, indices, depth + 1) for key, item in outline.items()}
        case ["list" | "tuple" as kind, *items]:
            checked = [_checked(item, indices, depth + 1) for item in items]
            return checked if kind == "list" else tuple(checked)
    raise _malformed("its outline has an impossible part")


def _malformed(cause: str) -> ProtocolError:
    return ProtocolError(f"a frame has a malformed value: {cause}")


def take_apart(value: Any) -> tuple[Any, list[Any], list[Path]]:
    """Its template, and its arrays with their paths. Only a write checks keys and scalars."""
    arrays: list[Any] = []
    paths: list[Path] = []
    return _template_for(value, (), arrays, paths), arrays, paths


def _template_for(value: Any, path: Path, arrays: list[Any], paths: list[Path]) -> Any:
    if (role := role_of(type(value), value)) == "scalar":
        return value
    if role == "array":
        arrays.append(value)
        paths.append(path)
        return ArrayAt(len(arrays) - 1)
    if len(path) >= MAX_DEPTH:
        raise _too_deep(path)
    if not isinstance(value, (list, tuple)):
        return {k: _template_for(item, (*path, k), arrays, paths) for k, item in value.items()}
    items = [_template_for(item, (*path, i), arrays, paths) for i, item in enumerate(value)]
    return items if isinstance(value, list) else tuple(items)


def scalars_in(template: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each with the name that an array would have in its place."""
    kind = type(template)
    if kind in (dict, list, tuple):
        for key, item in template.items() if kind is dict else enumerate(template):
            yield from scalars_in(item, f"{prefix}{key}/")
    elif kind is not ArrayAt:
        yield prefix[:-1], template


def build(template: Any, array_at: Callable[[int], Any]) -> Any:
    """New containers of the template's form, with `array_at(index)` for each array."""
    kind = type(template)
    if kind is ArrayAt:
        return array_at(template.position)
    if kind is dict:
        return {key: build(item, array_at) for key, item in template.items()}
    if kind is list or kind is tuple:
        return kind([build(item, array_at) for item in template])
    return template
