"""A multiprocessing context for torch's iterator, whose queues are sockets and lanes.

So torch itself deals indices, orders batches and seeds workers. And a library that builds a loader
of its own from the attributes of ours, as Accelerate does, keeps the lanes.
"""

import collections
import contextlib
import copyreg
import inspect
import io
import multiprocessing.context
import os
import pickle
import queue
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._utils import ExceptionWrapper

from framelane import _native
from framelane._lifeline import describe_exit, socket_pair
from framelane.errors import EndOfStream, PeerDied, Timeout
from framelane.lane.internal import PrivateReader, ReaderSet
from framelane.torch import placing, worker
from framelane.torch.batches import QUEUE_LENGTH, Arrived, BatchReader

_PATIENCE_S = 5  # With workers that were told to stop. torch has as much for each in turn.


class LaneContext(multiprocessing.context.BaseContext):
    """Starts its processes as `base` does. It is of use to a DataLoader only."""

    def __init__(self, base: Any, *, pinned: bool) -> None:
        self.base = base  # None for the default.
        self._pinned = pinned

    def get_start_method(self, allow_none: bool = False) -> Any:
        return (self.base or torch.multiprocessing).get_start_method(allow_none)

    def Queue(self) -> Any:  # type: ignore[override]
        return Queue(pinned=self._pinned)

    def Event(self) -> Any:
        return Event()

    def Process(self, *, target: Callable[..., None], args: tuple[Any, ...]) -> "Worker":
        arguments = dict(inspect.signature(target).bind(*args).arguments)
        orders, results = arguments.pop("index_queue"), arguments.pop("data_queue")
        stop = arguments.pop("done_event")
        one = orders.worker = Worker(self.base or torch.multiprocessing, target, arguments, results)
        stop.workers.append(one)
        return one


class Event:
    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self._is_set = False

    def set(self) -> None:
        self._is_set = True
        for one in self.workers:
            one.stop()

    def is_set(self) -> bool:
        return self._is_set


class Queue:
    """One worker's orders or the results of them all: torch does not say which it is making."""

    def __init__(self, *, pinned: bool) -> None:
        self.worker: Worker | None = None
        self.arrived: collections.deque[Arrived] = collections.deque()
        self._pinned = pinned
        self._readers: ReaderSet[Worker] | None = None
        self._workers: list[Worker] = []
        self._is_interrupted = False

    def put(self, item: Any) -> None:
        if self.worker is not None:
            self.worker.send(item)
        elif self._readers is not None:  # torch wakes its pinning thread so.
            self._is_interrupted = True
            self._readers.interrupt()

    def get(self, timeout: float) -> tuple[Any, Any]:
        return self.open(self.take(timeout))

    def open(self, result: Arrived) -> tuple[Any, Any]:
        try:
            return result.key, placing.on_host(result, pinned=self._pinned)
        except Exception:
            return result.key, ExceptionWrapper(where="while a batch was unpickled")

    def take(self, timeout: float) -> Arrived:
        """Raises queue.Empty, or RuntimeError once a worker has died."""
        deadline = time.monotonic() + timeout
        while not self.arrived:
            is_late = time.monotonic() >= deadline
            for one in self._workers:
                one.check(thoroughly=is_late)
            if is_late or self._is_interrupted:
                raise queue.Empty
            self.receive(max(deadline - time.monotonic(), 0))
        return self.arrived.popleft()

    def receive(self, timeout: float) -> None:
        """Add to `arrived` all that has come, after waiting at most `timeout` for anything."""
        for one in self._readers.wait(timeout) if self._readers is not None else ():
            one.receive(self.arrived.append)

    def look_ahead(self) -> None:
        """Once a worker has died, `arrived` must run empty, so that `take` tells of it."""
        if not any(one.has_broken_off() for one in self._workers):
            self.receive(0)

    def add(self, one: "Worker", lane: PrivateReader) -> None:
        if self._readers is None:
            self._readers = ReaderSet()
        self._readers.add(lane, weakref.proxy(one))
        self._workers.append(weakref.proxy(one))

    def remove(self, lane: PrivateReader) -> None:
        assert self._readers is not None
        self._readers.remove(lane)

    def cancel_join_thread(self) -> None:
        """Closing waits for no thread."""

    def close(self) -> None:
        """Setting the event has closed all that there is."""


class Worker:
    """The trainer's side of a worker. To torch, it is a Process."""

    def __init__(
        self, base: Any, loop: Callable[..., None], arguments: dict[str, Any], results: Queue
    ) -> None:
        _native.allow_descriptors()
        self._trainer, self._number, self._results = os.getpid(), arguments["worker_id"], results
        self._orders, orders = socket_pair()
        self._parent, parent = socket_pair()
        channel, lane = _native.Channel.create_pair()
        self._theirs = worker.Sockets(orders, socket.socket(fileno=lane.detach()), parent)
        self._lane = PrivateReader(
            worker.LANE,
            channel,
            depth=QUEUE_LENGTH,
            max_held=QUEUE_LENGTH,
            spin_us=0,
            writable=True,
        )
        self._reader: BatchReader | None = BatchReader(self._lane)
        results.add(self, self._lane)
        self._process = base.Process(
            target=worker.run, args=(loop, arguments, self._theirs), daemon=True
        )
        self._sender: threading.Thread | None = None  # The last with bytes that did not fit.
        self._may_end = False
        self._deadline = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_process"), name)

    def start(self) -> None:
        try:
            self._process.start()
        finally:
            for end in self._theirs:
                end.close()

    def send(self, order: Any) -> None:
        """It never waits, since the worker may be busy or stuck."""
        self._may_end |= order is None
        pickler = pickle.Pickler(file := io.BytesIO())
        pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_indices}
        pickler.dump(order)
        rest = file.getbuffer()
        if self._sender is None or not self._sender.is_alive():
            try:
                rest = rest[self._orders.send(rest, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                pass
            except OSError:  # It was stopped, or has died, which its lane tells.
                return
        if rest:
            job = self._sender, self._orders, rest
            self._sender = threading.Thread(target=_send_after, args=job, daemon=True)
            self._sender.start()

    def receive(self, deliver: Callable[[Arrived], None]) -> None:
        try:
            while self._reader is not None and self._lane.is_ready():
                if (result := self._reader.read_frame()) is not None:
                    deliver(result)
        except Timeout:
            pass
        except (EndOfStream, PeerDied):
            self._close_lane()

    def has_broken_off(self) -> bool:
        return self._reader is None and not self._may_end

    def check(self, *, thoroughly: bool) -> None:
        """Raise if it has died. Its lane shows that at once, unless a stray fork holds it open."""
        has_ended = self._reader is None or (thoroughly and not self._process.is_alive())
        if self._may_end or not has_ended:
            return
        self._process.join(_PATIENCE_S)
        who = f"DataLoader worker {self._number} (pid {self._process.pid})"
        if (status := self._process.exitcode) is None:
            raise RuntimeError(f"{who} has stopped unexpectedly")
        raise RuntimeError(f"{who} exited unexpectedly: it {describe_exit(status)}")

    def stop(self) -> None:
        """It finishes the batch that it has begun, and then ends."""
        self._may_end, self._deadline = True, time.monotonic() + _PATIENCE_S
        with contextlib.suppress(OSError):  # In a fork it is closed.
            self._orders.shutdown(socket.SHUT_RDWR)
        if self._sender is not None and os.getpid() == self._trainer:
            self._sender.join()
        self._orders.close()
        self._close_lane()
        self._results.arrived.clear()

    def join(self, timeout: float | None = None) -> None:
        """After `stop`, it is killed if it has not ended in time."""
        if os.getpid() != self._trainer:
            return
        if not self._deadline:
            self._process.join(timeout)
            return
        try:
            self._process.join(max(self._deadline - time.monotonic(), 0))
        finally:
            self._parent.close()
        self._process.kill()
        self._process.join(_PATIENCE_S)

    def is_alive(self) -> bool:
        return os.getpid() == self._trainer and self._process.is_alive()

    def _close_lane(self) -> None:
        if self._reader is not None:
            self._reader = None
            self._results.remove(self._lane)
            self._lane.close()


def _send_after(earlier: threading.Thread | None, orders: socket.socket, rest: memoryview) -> None:
    if earlier is not None:
        earlier.join()
    with contextlib.suppress(OSError):
        orders.sendall(rest, socket.MSG_NOSIGNAL)


def _reduce_indices(indices: torch.Tensor) -> Any:
    """torch would pickle all of the permutation that they are a slice of."""
    return torch.from_numpy, (indices.numpy(force=True).copy(),)
