"""Which requests run next, and which run together."""

import collections
import threading
import time
from collections.abc import Callable

from framelane.lane.internal import ReaderSet
from framelane.serving.server.connection import ClientConnection
from framelane.serving.server.request import Request, Sender

_LONGEST_PATIENCE_NS = 10_000_000

Anticipate = Callable[[list[Request]], None]  # Gets the likely start of a batch that is filling.


class Scheduler:
    """Idle workers take turns at it, so a request reaches its worker with no hand-over."""

    def __init__(self, max_batch: int | None, max_wait_us: float | None) -> None:
        self.readers: ReaderSet[ClientConnection] = ReaderSet()
        self.is_stopping = False
        self.queued = 0
        self._limit = max_batch or 1
        self._max_wait_ns = None if max_wait_us is None else max_wait_us * 1000
        self._turn = threading.Lock()
        self._idle: set[object] = set()
        self._returning = collections.deque[tuple[Sender, int]](maxlen=min(self._limit, 1024))
        # In the order in which they are next served. No queue is empty.
        self._queues: dict[Sender, list[Request]] = {}

    def expect_again(self, batch: list[Request], took_ns: int) -> None:
        """Just before `batch` is answered. Waiting for its clients pays if they are quicker."""
        if self._limit > 1 and self._max_wait_ns is None:
            now_ns, patience_ns = time.monotonic_ns(), min(took_ns, _LONGEST_PATIENCE_NS)
            for request in batch:
                request.client.replied_ns = now_ns
            quick = [r.client for r in batch if r.client.turnaround_ns < patience_ns]
            self._returning.extend([(client, now_ns + patience_ns) for client in quick])

    def next_batch(self, worker: object, anticipate: Anticipate) -> list[Request]:
        """Empty once the server is stopping."""
        self._idle.add(worker)
        with self._turn:
            self._idle.discard(worker)
            self._collect(0 if self._queues else None)
            while not self._queues and not self.is_stopping:
                self._collect(None)
            if self._limit == 1:
                return [] if self.is_stopping else [self._take_one()]
            self._let_batch_fill(anticipate)
            return [] if self.is_stopping else self._take()

    def full_batch(self) -> list[Request]:
        """One that a busy worker may prepare ahead. Empty if there is none, or a worker is idle."""
        if not self._turn.acquire(blocking=False):
            return []
        try:
            self._collect(0)
            return self._take() if not self.is_stopping and self._is_full() else []
        finally:
            self._turn.release()

    def stop(self) -> None:
        """Answers every request that no worker has taken."""
        self.is_stopping = True
        self.readers.interrupt()
        with self._turn:
            self._collect(0)
            while self._queues:
                client, requests = self._queues.popitem()
                self.queued -= len(requests)
                for request in requests:
                    client.fail(request.tag, None)

    def _collect(self, timeout: float | None) -> None:
        for client in self.readers.wait(timeout):
            if requests := client.take_requests():
                self._queues.setdefault(client, []).extend(requests)
                self.queued += len(requests)

    def _is_full(self) -> bool:
        if self.queued < self._limit:
            return False
        specs = self._next().layout.specs
        alike = sum(r.layout.specs == specs for queue in self._queues.values() for r in queue)
        return alike >= self._limit

    def _next(self) -> Request:
        return next(iter(self._queues.values()))[0]

    def _let_batch_fill(self, anticipate: Anticipate) -> None:
        """By default, wait only for clients that were just answered and tend to call right back.

        Otherwise they would split into groups that run in turn, each paying for a whole batch.
        """
        start_ns = time.monotonic_ns()
        while not self.is_stopping and not self._is_full():
            if self._max_wait_ns is not None:
                until_ns = min(self._next().sent_ns, start_ns) + self._max_wait_ns
            else:
                until_ns = self._last_return_ns()
            if (left_ns := until_ns - time.monotonic_ns()) <= 0:
                return
            queued = self.queued
            self._collect(0)
            if self.queued == queued:  # There is time to spare.
                anticipate([queue[0] for queue in self._queues.values()])
                self._collect(left_ns / 1e9)

    def _last_return_ns(self) -> int:
        """By when the clients that are still expected should be back. Those answered last are."""
        while self._returning:
            client, due_ns = expected = self._returning.pop()
            if client.replied_ns and not client.is_gone and client not in self._queues:
                self._returning.append(expected)
                return due_ns
        return 0

    def _take_one(self) -> Request:
        client = next(iter(self._queues))
        request, *rest = self._queues.pop(client)
        if rest and not client.is_gone:
            self._queues[client] = rest
            self.queued -= 1
        else:
            self.queued -= 1 + len(rest)
        return request

    def _take(self) -> list[Request]:
        """Requests like the next one, from each client in turn. Those served go to the back.

        Idle workers are left their share, which they run side by side with this one.
        """
        specs, batch = self._next().layout.specs, list[Request]()
        candidates = collections.deque(self._queues)
        share = min(self._limit, -(-self.queued // (1 + len(self._idle))))
        if share == self.queued == len(candidates):  # The usual case: one from each, and all fit.
            heads = [queue[0] for queue in self._queues.values()]
            if all(request.layout.specs == specs for request in heads):
                self._queues.clear()
                self.queued = 0
                return heads
        while candidates and len(batch) < share:
            client = candidates.popleft()
            queue = self._queues[client]
            for position, request in enumerate(queue):
                if request.layout.specs == specs:
                    batch.append(request)
                    del queue[position], self._queues[client]
                    if queue and not client.is_gone:
                        self._queues[client] = queue
                        candidates.append(client)
                    else:
                        self.queued -= len(queue)
                    break
        self.queued -= len(batch)
        return batch
