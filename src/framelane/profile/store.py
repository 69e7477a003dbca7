"""Keeps the newest chunks of a profile, within a budget."""

import collections
from typing import Any, NamedTuple

import msgspec

from framelane.profile.packing import Rows, packed_fields, share_functions
from framelane.profile.records import Chunk, Function, Method

MAX_BYTES = 64 << 20

Losses = collections.Counter[Method]


def losses_without(chunk: Chunk) -> Losses:
    """What is lost if `chunk` is, with what it had lost itself."""
    held: dict[Method, int] = {
        "lanes": len(chunk.published) + len(chunk.taken) + len(chunk.released) + len(chunk.batches),
        "python": sum(stack.running + stack.waiting for stack in chunk.stacks),
        "gpu": sum(pc.samples for pc in chunk.pcs),
    }
    return Losses(held) + Losses(chunk.lost)


def with_losses(chunk: Chunk, losses: Losses) -> Chunk:
    return msgspec.structs.replace(chunk, lost=dict(losses + Losses(chunk.lost)))


class _Kept(NamedTuple):
    rest: bytes
    rows: dict[str, Rows[Any]]

    @property
    def nbytes(self) -> int:
        return len(self.rest) + sum(rows.nbytes for rows in self.rows.values())

    def chunk(self) -> Chunk:
        return msgspec.structs.replace(msgspec.msgpack.decode(self.rest, type=Chunk), **self.rows)


class Store:
    """One thread adds, and any may read."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._room = max_bytes
        # Encoded, they are small and give the garbage collector no work.
        self._kept = collections.deque[_Kept]()
        self._lost = Losses()

    def add(self, chunk: Chunk) -> None:
        rows = packed_fields(chunk)
        rest = msgspec.structs.replace(chunk, **{name: [] for name in rows})
        self._kept.append(_Kept(msgspec.msgpack.encode(rest), rows))
        self._room -= self._kept[-1].nbytes
        while self._room < 0 and len(self._kept) > 1:
            oldest = self._kept.popleft()
            self._room += oldest.nbytes
            self._lost = self._lost + losses_without(oldest.chunk())

    def chunks(self) -> list[Chunk]:
        """Their long lists are the store's own `Rows`, so they are only for reading."""
        chunks: list[Chunk] = []
        functions: dict[Function, Function] = {}
        for kept in self._kept.copy():
            chunks.append(kept.chunk())
            share_functions(chunks[-1], functions)
        if chunks:
            chunks[0] = with_losses(chunks[0], self._lost)
        return chunks
