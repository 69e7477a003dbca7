"""Makes tensors of a batch that has arrived: on the host, pinned, or on a device."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from framelane import _native
from framelane.memory.cuda.streams import WHOLE_CONTEXT
from framelane.torch import pickling
from framelane.torch.batches import Arrived, ArrivedPiece

_BYTE = np.dtype(np.uint8)


def has_cuda() -> bool:
    """ROCm's devices are "cuda" to torch too."""
    return torch.version.cuda is not None and torch.cuda.is_available()


def on_host(batch: Arrived, *, pinned: bool = False) -> Any:
    make = _pinned_tensor if pinned and has_cuda() else _host_tensor
    return pickling.join(batch.pickled, [make(piece) for piece in batch.pieces], None)


def start_move(batch: Arrived, device: torch.device) -> Callable[[], Any]:
    """Returns a function that waits for the move, and gives the batch."""
    if device.type != "cuda" or not has_cuda():
        return lambda: move_now(on_host(batch), device)
    with torch.inference_mode(False):  # The step that gets this batch may be in another mode.
        tensors, done = _queue_upload(batch.pieces, device)
    pickled = batch.pickled

    def finish() -> Any:
        done.synchronize()  # So that any stream may use it, and the host cannot run far ahead.
        _note_current_stream(tensors, device)
        return pickling.join(pickled, tensors, device)

    return finish


def move_now(batch: Any, device: torch.device) -> Any:
    if device.type != "cuda" or not has_cuda():
        return pickling.moved(batch, device)[0]
    _follow_users(device)
    with torch.cuda.stream(stream := _upload_stream(device)):
        moved, leaves = pickling.moved(batch, device)
    stream.synchronize()
    _note_current_stream(leaves, device)
    return moved


def _host_tensor(piece: ArrivedPiece) -> torch.Tensor:
    if piece.size < pickling.LARGE:
        return _copy_of(piece, pinned=False)
    return pickling.over(torch.from_numpy(piece.memory.array), piece.dtype, 0, piece.shape)


def _copy_of(piece: ArrivedPiece, *, pinned: bool) -> torch.Tensor:
    tensor = torch.empty(piece.shape, dtype=piece.dtype, device="cpu", pin_memory=pinned)
    _native.copy(tensor.data_ptr(), _address_of(piece), piece.size)
    return tensor


def _address_of(piece: ArrivedPiece) -> int:
    array, lease = piece.memory
    return (array.ctypes.data if lease is None else lease.address) + piece.offset


def _pinned_address_of(piece: ArrivedPiece, ordinal: int) -> int:
    """0 unless it is in a block that could be pinned."""
    lease = piece.memory.lease
    return lease.region.pinned_address(ordinal, _address_of(piece)) if lease else 0


@functools.cache
def _context(ordinal: int) -> int:
    return _native.open_gpu(ordinal)[0]


def _pinned_tensor(piece: ArrivedPiece) -> torch.Tensor:
    if piece.stays_on_host:
        return _host_tensor(piece)
    is_large = piece.size >= pickling.LARGE
    if not (address := is_large and _pinned_address_of(piece, torch.cuda.current_device())):
        return _copy_of(piece, pinned=True)
    view = _native.numpy_view(piece.memory.array, address, _BYTE, (piece.size,), (), True)
    weakref.finalize(view, _outlast_copies, piece.memory.lease, os.getpid()).atexit = False
    return pickling.over(torch.from_numpy(view), piece.dtype, 0, piece.shape)


def _outlast_copies(lease: Any, pid: int) -> None:
    """Any stream of any GPU in use may be reading it, for a copy with `non_blocking`."""
    for ordinal in range(torch.cuda.device_count() if os.getpid() == pid else 0):
        if torch._C._cuda_hasPrimaryContext(ordinal):
            _native.add_unknown_user(lease, _context(ordinal))


@functools.cache
def _upload_stream(device: torch.device) -> Any:
    """One for all loaders, since torch keeps a cache of memory for each stream.

    torch's own come from a small pool, and a user who got the same would share that cache.
    """
    return torch.cuda.ExternalStream(_native.create_stream(_context(device.index)), device)


def _follow_users(device: torch.device) -> None:
    """torch reuses memory in the upload stream's order, but any other may still be reading it."""
    handle = _upload_stream(device).cuda_stream
    _native.order_streams(_context(device.index), WHOLE_CONTEXT, handle)


def _note_current_stream(leaves: list[Any], device: torch.device) -> None:
    """It is slow, and needed only where torch gives memory back behind one stream alone."""
    settings = (os.environ.get(f"PYTORCH_{name}_CONF", "") for name in ("ALLOC", "CUDA_ALLOC"))
    if any("expandable_segments" in text or "cudaMallocAsync" in text for text in settings):
        for leaf in leaves:
            if getattr(leaf, "is_cuda", False) and getattr(leaf, "layout", 0) is torch.strided:
                leaf.record_stream(torch.cuda.current_stream(device))


def _queue_upload(pieces: list[ArrivedPiece], device: torch.device) -> tuple[list[Any], Any]:
    stream, context = _upload_stream(device), _context(device.index)
    handle = stream.cuda_stream
    tensors, targets, sources, sizes = [], [], [], []
    with torch.cuda.stream(stream):
        if torch.are_deterministic_algorithms_enabled():  # Then `empty` fills its memory.
            _follow_users(device)
        for piece in pieces:
            if piece.stays_on_host:
                tensors.append(_host_tensor(piece))
                continue
            tensors.append(tensor := torch.empty(piece.shape, dtype=piece.dtype, device=device))
            if piece.size > 0:
                targets.append(tensor.data_ptr())
                sources.append(_pinned_address_of(piece, device.index) or _address_of(piece))
                sizes.append(piece.size)
    for lease in {piece.memory.lease for piece in pieces}:
        if lease is not None:
            _native.add_own_stream(lease, context, handle, stream)
    _follow_users(device)
    if not (status := _native.enter_context(context)):
        # One at a time: the driver's call for a batch of such sizes blocks until they have ended.
        status = _native.queue_uploads(targets, sources, sizes, False, handle)
        _native.leave_context()
    if status:
        raise _native.gpu_error(status)
    done = torch.cuda.Event(blocking=True)
    done.record(stream)
    return tensors, done
