"""Keeps a profile's rows encoded, in a fraction of the memory that they take as objects."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

import msgspec

from framelane.profile.records import Chunk, Function

Row = TypeVar("Row", bound=msgspec.Struct)

_BLOCK_ROWS = 1024
_PACKED_FIELDS = "published", "taken", "released", "batches", "stacks", "pcs"


class Rows(Sequence[Row]):
    """Going through them is cheap, and so are the first and the last. Other places are not."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._blocks: list[bytes] = []
        self._count = 0
        remaining = iter(rows)
        while block := list(itertools.islice(remaining, _BLOCK_ROWS)):
            if not self._blocks:
                self._first = block[0]
            self._last = block[-1]
            self._blocks.append(msgspec.msgpack.encode(block))
            self._count += len(block)

    @classmethod
    def joined(cls, pieces: Iterable["Rows[Row]"]) -> "Rows[Row]":
        """It shares their memory."""
        whole = cls(())
        for piece in filter(None, pieces):
            if not whole:
                whole._first = piece._first
            whole._last = piece._last
            whole._blocks += piece._blocks
            whole._count += piece._count
        return whole

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._blocks))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        blocks = (_decoder(type(self._first)).decode(block) for block in self._blocks)
        return itertools.chain.from_iterable(blocks)

    @overload
    def __getitem__(self, place: int) -> Row: ...
    @overload
    def __getitem__(self, place: slice) -> list[Row]: ...
    def __getitem__(self, place: int | slice) -> Row | list[Row]:
        if self._count and place in (0, -1):
            return self._first if place == 0 else self._last
        return list(self)[place]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


def packed_fields(chunk: Chunk) -> dict[str, Rows[Any]]:
    """To stand in for the chunk's long lists, in a chunk that is only read from then on."""
    return {name: Rows(rows) for name in _PACKED_FIELDS if (rows := getattr(chunk, name))}


def share_functions(chunk: Chunk, known: dict[Function, Function]) -> None:
    """Chunk after chunk names the same ones."""
    chunk.functions = [known.setdefault(function, function) for function in chunk.functions]


@functools.cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(list[kind])
