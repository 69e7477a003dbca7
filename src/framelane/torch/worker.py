"""A worker's process. It runs torch's own loop, over queues of ours."""

import contextlib
import gc
import math
import pickle
import queue
import signal
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils import collate
from torch.utils.data._utils.worker import _IterableDatasetStopIteration

from framelane import _native
from framelane._lifeline import die_with, has_hung_up
from framelane.errors import Error, Timeout
from framelane.lane.address import Address
from framelane.lane.internal import PrivateWriter
from framelane.torch import pickling
from framelane.torch.batches import BatchWriter

LANE = Address("DataLoader", Path())
_WORTH_STREAMING = 16 << 10  # Bytes of a sample. Below it, checking them in Python costs more.


class Sockets(NamedTuple):
    orders: socket.socket
    results: socket.socket
    parent: socket.socket  # It carries nothing, and hangs up when the trainer dies.


def run(loop: Callable[..., None], arguments: dict[str, Any], sockets: Sockets) -> None:
    gc.freeze()  # The trainer's garbage may own threads or GPU memory, which a fork cannot free.
    die_with(sockets.parent)
    if arguments["persistent_workers"]:  # They outlive a Ctrl-C that the trainer catches.
        signal.signal(signal.SIGINT, lambda *_: None)
    _native.allow_descriptors()
    channel = _native.Channel(_native.Descriptor(sockets.results.detach()))
    with PrivateWriter(LANE, channel, gives_frames_away=True) as lane:
        if not _has_reader(lane, sockets.orders):
            return
        queues = _Queues(sockets.orders, lane)
        functions = collate.default_collate_fn_map
        if functions[torch.Tensor] is collate.collate_tensor_fn:
            functions[torch.Tensor] = queues.stack
        torch.UntypedStorage._new_shared = queues.new_storage
        loop(**arguments, index_queue=queues, data_queue=queues, done_event=queues)


def _has_reader(lane: PrivateWriter, orders: socket.socket) -> bool:
    """False if the trainer has stopped us already. Its reader may have come and gone unseen."""
    with contextlib.suppress(Error, KeyboardInterrupt):
        while not has_hung_up(orders):
            with contextlib.suppress(Timeout):
                lane.wait_for_readers(timeout=0.02)
                return True
    return False


class _Queues:
    """The queue of orders, the queue of results and the event that torch's loop is given."""

    def __init__(self, orders: socket.socket, lane: PrivateWriter) -> None:
        orders.setblocking(True)
        self._socket, self._orders = orders, orders.makefile("rb")
        self._lane, self._writer = lane, BatchWriter(lane)
        self._key: Any = None

    def get(self, timeout: float) -> Any:
        """The next order. Only now has the loop let go of its result, so only now is that sent."""
        try:
            self._writer.publish()
        except Error as error:
            self._prepare_failure(error)
            raise queue.Empty from None
        try:
            return pickle.load(self._orders)
        except (EOFError, OSError, pickle.UnpicklingError):
            if self.is_set():
                return None
            raise

    def put(self, result: tuple[Any, Any]) -> None:
        self._key, data = result
        is_signal = isinstance(data, ExceptionWrapper | _IterableDatasetStopIteration)
        if isinstance(data, ExceptionWrapper):
            data.exc_type = next(filter(_is_importable, data.exc_type.__mro__))
        try:
            is_batch = isinstance(self._key, int) and not is_signal
            self._writer.prepare(self._key, data, is_batch=is_batch)
        except Exception as error:
            self._prepare_failure(error)

    def _prepare_failure(self, error: Exception) -> None:
        info = type(error), error, error.__traceback__
        failure = ExceptionWrapper(info, where="while a DataLoader worker sent a batch")
        try:
            self._writer.prepare(self._key, failure, is_batch=False)
        except Error:
            if not self.is_set():
                raise

    def is_set(self) -> bool:
        """Whether the trainer has stopped its workers."""
        return has_hung_up(self._socket)

    def cancel_join_thread(self) -> None:
        """There is no thread."""

    def close(self) -> None:
        self._lane.close()

    def new_storage(self, size: int, *, device: Any = "cpu") -> Any:
        """For collation that allocates as torch's does: a copy of that, or PyG's."""
        if torch.device(device).type != "cpu":
            return torch.UntypedStorage(size, device=device)
        return self._writer.empty((size,), torch.uint8, size).untyped_storage()

    def stack(self, samples: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
        """In place of torch's collation of tensors. It streams large ones past the cache."""
        first = samples[0]
        if first.is_nested or first.layout is not torch.strided:
            return collate.collate_tensor_fn(samples)  # It explains why it cannot.
        if not pickling.is_plain(first):
            return torch.stack(list(samples))
        shape, size = (len(samples), *first.shape), first.nbytes
        out = self._writer.empty(shape, first.dtype, math.prod(shape) * first.itemsize)
        if size < _WORTH_STREAMING or not all(_is_row_like(first, one) for one in samples):
            return torch.stack(samples, out=out)
        _native.copy_rows(out.data_ptr(), [one.data_ptr() for one in samples], size)
        return out


def _is_row_like(first: torch.Tensor, sample: Any) -> bool:
    """Whether stacking it after `first` is a plain copy of its bytes."""
    return (
        type(sample) is torch.Tensor
        and sample.dtype is first.dtype
        and pickling.is_plain(sample)
        and sample.shape == first.shape
        and sample.is_contiguous()
        and not (sample.requires_grad or sample.is_conj() or sample.is_neg())
    )


def _is_importable(kind: type) -> bool:
    with contextlib.suppress(pickle.PicklingError, AttributeError):
        return bool(pickle.dumps(kind))
    return False
