"""How a worker's results cross its lane.

Each large piece is a frame, so that it is freed by itself. A last frame has the small pieces, the
pickle and a table of all the pieces. Its `meta` says where that table begins.
"""

import functools
import pickle
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from framelane import _native
from framelane.errors import ProtocolError
from framelane.lane.frame import Draft
from framelane.lane.internal import PrivateReader, PrivateWriter, lease_of
from framelane.torch import pickling

QUEUE_LENGTH = _native.MAX_HELD
_MAX_DRAFTS = 256  # Of the 512 that a writer may have open.
# Beyond so many frames of a worker, pieces are copied. That lets the user keep any number.
_MAX_KEPT = 256


class BatchWriter:
    def __init__(self, lane: PrivateWriter) -> None:
        self._lane = lane
        # Those under the tensors of `empty`, by address. The reference removes its own entry.
        self._drafts: dict[int, tuple[Draft, weakref.ref[Any]]] = {}
        self._unpublished: list[Draft] = []

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
        """A tensor that needs no copy if it ends up in the next result."""
        if nbytes < pickling.LARGE or len(self._drafts) >= _MAX_DRAFTS or self._lane.is_closed:
            return torch.empty(shape, dtype=dtype, device="cpu")
        draft = self._lane.loan(nbytes, np.uint8)
        address, view = lease_of(draft).address, draft.array[:]
        # A finalizer in Python would swallow Ctrl-C, and print its traceback.
        forget = functools.partial(self._drafts.pop, address)
        self._drafts[address] = draft, weakref.ref(view, forget)
        return pickling.over(torch.from_numpy(view), dtype, 0, shape)

    def prepare(self, key: Any, data: Any, *, is_batch: bool) -> None:
        """Do all that needs `data`, for `publish`. If this raises, nothing will arrive."""
        pickled, pieces = pickling.split(data)
        self._unpublished, drafts = [], []
        copied: list[list[Any]] = []
        in_place: list[list[Any]] = []
        table, small, end = [], [], 0
        for tensor, stays_on_host in pieces:
            address, size = tensor.data_ptr(), tensor.nbytes
            table.append(row := [tensor.dtype, tuple(tensor.shape), size, stays_on_host, end])
            if size < pickling.LARGE:
                small.append((end, address, size))
                end += -(-size // _native.ALIGNMENT) * _native.ALIGNMENT
            elif (entry := self._drafts.get(address)) is not None and entry[0].nbytes == size:
                drafts.append(self._drafts.pop(address)[0])
                in_place.append(row)
            else:
                with self._lane.loan(size, np.uint8, protect=False) as draft:
                    _native.copy_rows(lease_of(draft).address, [address], size)
                copied.append(row)
        for distance, row in enumerate(reversed(copied + in_place), 1):
            row[-1] = -distance  # A large piece's place is how far its frame is from the last.
        notes = pickle.dumps((key, is_batch, table, pickled))
        last = self._lane.loan(end + len(notes), np.uint8, protect=False)
        last.meta, base = end, lease_of(last).address
        for offset, address, size in small:
            _native.copy(base + offset, address, size)
        last.array[end:] = np.frombuffer(notes, np.uint8)
        self._unpublished = [*drafts, last]
        self._drafts.clear()

    def publish(self) -> None:
        """Call it once `data` is gone. Readers get a copy of a tensor that is still alive."""
        drafts, self._unpublished = self._unpublished, []
        for draft in drafts:
            draft.publish()


class Memory(NamedTuple):
    array: NDArray[np.uint8]
    lease: _native.Lease | None  # None for a private copy.


class ArrivedPiece(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    size: int
    stays_on_host: bool
    memory: Memory
    offset: int


class Arrived(NamedTuple):
    key: Any
    is_batch: bool  # Otherwise it is one of the signals between torch's worker and its iterator.
    pickled: bytes
    pieces: list[ArrivedPiece]


class BatchReader:
    def __init__(self, lane: PrivateReader) -> None:
        self._lane = lane
        self._large: dict[int, Memory] = {}  # By seq.

    def read_frame(self) -> Arrived | None:
        """The result that the next frame completes, if any. It does not wait."""
        frame = self._lane.read(0)
        if self._lane.held > _MAX_KEPT:
            memory = Memory(frame.array.copy(), None)
        else:
            memory = Memory(frame.array, lease_of(frame))
        if frame.meta is None:
            self._large[frame.seq] = memory
            return None
        large, self._large = self._large, {}
        key, is_batch, table, pickled = pickle.loads(memory.array[frame.meta :].data)
        pieces = []
        for dtype, shape, size, stays_on_host, place in table:
            if place < 0 and frame.seq + place not in large:
                raise ProtocolError("an interruption lost a part of a batch. Iterate again.")
            source = (memory, place) if place >= 0 else (large[frame.seq + place], 0)
            pieces.append(ArrivedPiece(dtype, shape, size, stays_on_host, *source))
        return Arrived(key, is_batch, pickled, pieces)
