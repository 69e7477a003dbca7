"""A batch as a pickle and the pieces of memory that it refers to, and back."""

import copyreg
import io
import pickle
import types
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

# From this size a piece has a slot of its own. A smaller one is cheaper to copy than to track.
LARGE = 64 << 10

_TORCHS_REDUCERS = "torch.multiprocessing.reductions"
_COMPRESSED_INDICES = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}


class Piece(NamedTuple):
    tensor: torch.Tensor  # Contiguous, on the host.
    stays_on_host: bool


def split(batch: Any) -> tuple[bytes, list[Piece]]:
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(batch)
    return file.getvalue(), pickler.pieces


def join(pickled: bytes, pieces: Sequence[torch.Tensor], device: torch.device | None) -> Any:
    """`pieces` stand for those of `split`. Those that may leave the host are on `device`."""
    return _Unpickler(pickled, pieces, device).load()


def moved(batch: Any, device: torch.device) -> tuple[Any, list[Any]]:
    """A copy on `device`, and its leaves. Pickling finds tensors in a class of any kind."""
    pickler = _MovingPickler(file := io.BytesIO(), device)
    pickler.dump(batch)
    copy = _MovedUnpickler(file.getvalue(), pickler.leaves).load()
    return copy, [leaf for _, leaf in pickler.leaves.values()]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its storage on the host, its type and its strides say what it holds."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def over(memory: torch.Tensor, dtype: torch.dtype, offset: int, *shape_and_strides: Any) -> Any:
    """A tensor on the same storage. To autograd it is no view."""
    tensor = torch.empty(0, dtype=dtype, device=memory.device)
    return tensor.set_(memory.untyped_storage(), offset, *shape_and_strides)


class _Call:
    """Pickles as a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        # torch's loader heeds these. Its own would put a storage into /dev/shm.
        registered = ForkingPickler._extra_reducers.items()  # type: ignore[attr-defined]
        self.dispatch_table = copyreg.dispatch_table | {
            kind: reduce for kind, reduce in registered if reduce.__module__ != _TORCHS_REDUCERS
        }
        super().__init__(file, protocol=4)  # 5 would keep a read-only array so, unlike torch.
        self.pieces: list[Piece] = []
        self._storages: dict[tuple[int, int], int] = {}  # Those sent whole, and their pieces.
        self._host_only: set[int] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        is_large = type(value) is np.ndarray and value.nbytes >= LARGE
        if is_large and value.dtype.isnative and not value.dtype.hasobject:  # Pickle swaps bytes.
            return self._reduce_array(value)
        if isinstance(value, torch.UntypedStorage):
            whole = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value)
            return torch.Tensor.untyped_storage, (whole,)
        if isinstance(value, PackedSequence):
            self._host_only.add(id(value.batch_sizes))
        return NotImplemented

    def _add(self, tensor: torch.Tensor, *, stays_on_host: bool) -> int:
        self.pieces.append(Piece(tensor, stays_on_host))
        return len(self.pieces) - 1

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        kind = type(tensor)
        if kind is torch.Tensor and is_plain(tensor):
            return self._reduce_plain(tensor)
        if kind.__reduce_ex__ is not torch.Tensor.__reduce_ex__:  # A Parameter, for one.
            return NotImplemented
        if is_plain(tensor):
            arguments = _same, kind, (tensor.as_subclass(torch.Tensor),)
            return torch._tensor._rebuild_from_type_v2, (
                *arguments,
                torch._utils._get_obj_state(tensor),
            )
        if kind is torch.Tensor and tensor.is_cpu and not tensor.requires_grad:
            if tensor.is_sparse:
                return _coo, (
                    tensor._indices(),
                    tensor._values(),
                    tensor.shape,
                    tensor.is_coalesced(),
                )
            if names := _COMPRESSED_INDICES.get(tensor.layout):
                indices = [getattr(tensor, name)() for name in names]
                return _compressed, (indices, tensor.values(), tensor.shape, tensor.layout)
        torch.save(tensor, file := io.BytesIO())
        return _load, (np.frombuffer(file.getbuffer(), np.uint8),)

    def _reduce_plain(self, tensor: torch.Tensor) -> Any:
        stays_on_host, requires_grad = id(tensor) in self._host_only, tensor.requires_grad
        if requires_grad or tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg()
        storage = tensor.untyped_storage()
        # Views of most of a storage share it, as with torch. A smaller one must not keep it alive.
        if 2 * tensor.nbytes < storage.nbytes() or storage.nbytes() == 0:
            if not tensor.is_contiguous():
                return self._reduce_plain(tensor.clone().requires_grad_(requires_grad))
            index, offset, is_piece = self._add(tensor, stays_on_host=stays_on_host), 0, True
        else:
            key, offset = (storage.data_ptr(), storage.nbytes()), tensor.storage_offset()
            is_piece = key not in self._storages and tensor.nbytes == key[1]
            is_piece = is_piece and tensor.is_contiguous()
            if key not in self._storages:
                whole = tensor if is_piece else over(tensor, torch.uint8, 0, (key[1],))
                self._storages[key] = self._add(whole, stays_on_host=stays_on_host)
            index = self._storages[key]
        if is_piece and not requires_grad and 1 not in tensor.shape[1:]:
            return _piece, (index,)
        place = tensor.dtype, offset, tuple(tensor.shape), tensor.stride()
        return _view, (_Call(_piece, index), place, requires_grad)

    def _reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        order: Any = "F" if array.flags.fnc else "C"
        flat = np.require(array.ravel(order), requirements="W").view(np.uint8)
        index = self._add(torch.from_numpy(flat), stays_on_host=True)
        return _array, (_Call(_piece, index), array.dtype, array.shape, order)


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, pickled: bytes, pieces: Sequence[torch.Tensor], device: torch.device | None
    ) -> None:
        super().__init__(io.BytesIO(pickled))
        self._pieces, self._device = pieces, device

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is _piece:
            return self._pieces.__getitem__
        if found is _load and (device := self._device) is not None:
            return lambda saved: _load(saved).to(device)
        return found


class _MovingPickler(pickle.Pickler):
    """Within one process, so what is large or has no name goes by reference."""

    def __init__(self, file: io.BytesIO, device: torch.device) -> None:
        super().__init__(file)
        self.leaves: dict[int, tuple[Any, Any]] = {}  # Each original keeps its id in use.
        self._device = device

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, torch.nn.Parameter):  # It pickles as its class and a plain tensor.
            return None
        moves = isinstance(value, torch.Tensor | PackedSequence)
        if not moves and not isinstance(value, np.ndarray | type | types.FunctionType):
            return None
        if id(value) not in self.leaves:
            self.leaves[id(value)] = value, value.to(self._device) if moves else value
        return id(value)


class _MovedUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, leaves: dict[int, tuple[Any, Any]]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._leaves = leaves

    def persistent_load(self, key: int) -> Any:
        return self._leaves[key][1]


def _piece(index: int) -> torch.Tensor:
    raise pickle.UnpicklingError(f"piece {index} is outside the pickle. Use `join`.")


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _view(piece: torch.Tensor, place: Any, requires_grad: bool) -> torch.Tensor:
    return over(piece, *place).requires_grad_(requires_grad)


def _array(piece: torch.Tensor, dtype: Any, shape: Any, order: Any) -> Any:
    return piece.numpy().view(dtype).reshape(shape, order=order)


def _coo(indices: Any, values: Any, shape: Any, is_coalesced: bool) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=is_coalesced, check_invariants=False
    )


def _compressed(indices: Any, values: Any, shape: Any, layout: Any) -> torch.Tensor:
    return torch.sparse_compressed_tensor(
        *indices, values, shape, layout=layout, device=values.device, check_invariants=False
    )


def _load(saved: Any) -> Any:
    """Quantized and nested tensors, those on a GPU, and whatever else only torch can describe."""
    return torch.load(io.BytesIO(saved), weights_only=False)
