"""Which requests run next, and which run together."""

import collections
import math
import threading
import time
from collections.abc import Callable

from framelane.lane.internal import ReaderSet
from framelane.serving.server.connection import ClientConnection
from framelane.serving.server.request import Request, Sender
from framelane.serving.wire import Failure

_LONGEST_PATIENCE_NS = 10_000_000
_GUARD_EVERY_S = 0.002
STOPPED = Failure("ServerStopped")

Anticipate = Callable[[list[Request]], None]  # Gets the likely start of a batch that is filling.


class Scheduler:
    """Idle workers take turns at it, so a request reaches its worker with no hand-over."""

    def __init__(
        self, max_batch: int | None, max_wait_us: float | None, max_queue: int | None
    ) -> None:
        self.readers: ReaderSet[ClientConnection] = ReaderSet()
        self.is_stopping = False
        self.max_queue = max_queue
        self.expired = self.cancelled = self.refused = 0
        self._queued = 0  # In `_queues`.
        self._limit = max_batch or 1
        self._max_wait_ns = None if max_wait_us is None else max_wait_us * 1000
        self._turn = threading.Lock()
        self._nobody_reads = threading.Event()  # Only with `max_queue`.
        self._idle: set[object] = set()
        # Workers that are starting, or sending replies. They count as free, since a client may call
        # before they get here.
        self.on_their_way: set[object] = set()
        self._returning = collections.deque[tuple[Sender, int]](maxlen=min(self._limit, 1024))
        # In the order in which they are next served. No queue is empty.
        self._queues: dict[Sender, list[Request]] = {}
        # These would probably expire while they ran, so they wait until nothing else does.
        self._late: list[Request] = []
        self._given_back = collections.deque[Request]()
        self._sweep_by_ns = math.inf  # No request has an earlier deadline.
        self._has_departure = False
        self._last_served = 0  # A client's id, which does not keep its memory.
        self._last_took_ns = self._run_ns = 0

    @property
    def queued(self) -> int:
        return self._queued + len(self._late)

    def expect_again(self, batch: list[Request], took_ns: int) -> None:
        """Just before `batch` is answered. Waiting for its clients pays if they are quicker."""
        # The lesser of two, so that one slow run, such as the first, misleads nobody.
        last_ns, self._last_took_ns = self._last_took_ns, took_ns
        self._run_ns = took_ns if took_ns < last_ns else last_ns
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
            self.on_their_way.discard(worker)
            if self.max_queue is not None and not self.is_stopping:
                self._nobody_reads.clear()
            self._collect(0 if self._queues or self._late or self._given_back else None)
            while not self.is_stopping:
                if self._queues and self._limit > 1:
                    self._let_batch_fill(anticipate)
                if self._queues and not self.is_stopping:
                    batch = self._take() if self._limit > 1 else [self._take_one()]
                    if self.max_queue is not None:
                        self._refuse_excess(self.max_queue)
                        self._nobody_reads.set()
                    return batch
                self._collect(None)
            return []

    def full_batch(self) -> list[Request]:
        """One that a busy worker may prepare ahead. Empty if there is none, or a worker is idle."""
        if not self._turn.acquire(blocking=False):
            return []
        try:
            self._collect(0)
            return self._take() if not self.is_stopping and self._is_full() else []
        finally:
            self._turn.release()

    def has_requests(self) -> bool:
        return bool(self._queues or self.readers.wait(0))

    def are_all_wanted(self, batch: list[Request]) -> bool:
        """For a batch that was prepared ahead. If not, it is to be given back."""
        if self._turn.acquire(blocking=False):
            try:
                self._collect(0)
            finally:
                self._turn.release()
        now_ns = time.monotonic_ns()
        return not any(r.is_cancelled or r.client.is_gone or r.deadline_ns <= now_ns for r in batch)

    def give_back(self, batch: list[Request]) -> None:
        """Requests that have not begun. They go first."""
        self._given_back.extend(batch)
        self.readers.wake()
        if self.is_stopping:
            self.stop()

    def note_departure(self) -> None:
        """A client has gone, so its requests need not run."""
        self._has_departure = True

    def catch_up(self) -> None:
        """Read the requests that came while every worker was busy, unless one is reading."""
        if self._turn.acquire(blocking=False):
            try:
                if not self.is_stopping:
                    self._collect(0)
                    if self.max_queue is not None:
                        self._refuse_excess(self.max_queue)
            finally:
                self._turn.release()

    def guard_queue(self) -> None:
        """A thread's work, so that calls beyond `max_queue` are refused at once."""
        while self._nobody_reads.wait() and not self.is_stopping:
            time.sleep(_GUARD_EVERY_S)
            self.catch_up()

    def stop(self) -> None:
        """Answers every request that no worker has taken."""
        self.is_stopping = True
        self.readers.interrupt()
        with self._turn:
            self._collect(0)
            for request in self._take_all():
                request.client.fail(request.tag, STOPPED)
            self._nobody_reads.set()

    def _collect(self, timeout: float | None) -> None:
        for client in self.readers.wait(timeout):
            if requests := client.take_requests():
                self._queues.setdefault(client, []).extend(requests)
                self._queued += len(requests)
                for request in requests:
                    if request.deadline_ns < self._sweep_by_ns:
                        self._sweep_by_ns = request.deadline_ns
            if client.has_cancelled:
                client.has_cancelled, self._sweep_by_ns = False, 0
        if self._has_departure:
            self._has_departure, self._sweep_by_ns = False, 0
        while self._given_back:
            request = self._given_back.pop()
            queue = [request, *self._queues.pop(request.client, ())]
            self._queues = {request.client: queue, **self._queues}
            self._queued, self._sweep_by_ns = self._queued + 1, 0
        if self._sweep_by_ns != math.inf:
            now_ns = time.monotonic_ns()
            if self._sweep_by_ns < (soon_ns := now_ns + 2 * self._run_ns) or self._late:
                self._sweep(now_ns, soon_ns)

    def _sweep(self, now_ns: int, soon_ns: int) -> None:
        """Answers those that nobody waits for, and puts aside those that are due too soon.

        In an overload the oldest request is always about to expire, and would run in vain.
        """
        self._sweep_by_ns, turns = math.inf, list(self._queues)
        wanted = []
        for request in self._take_all():
            if request.deadline_ns <= now_ns:
                self.expired += 1
            elif request.is_cancelled or request.client.is_gone:
                self.cancelled += 1
            else:
                wanted.append(request)
                self._sweep_by_ns = min(self._sweep_by_ns, request.deadline_ns)
                continue
            request.client.fail(request.tag, Failure("Timeout"))
        timely = [request for request in wanted if request.deadline_ns >= soon_ns]
        late = [request for request in wanted if request.deadline_ns < soon_ns]
        late.sort(key=lambda request: request.deadline_ns)  # The last have the best chance.
        clients = {request.client for request in timely}
        if not timely:
            timely, late = late[-self._limit :], late[: -self._limit]
        elif len(timely) > len(clients):  # One that has several must not take another's only turn.
            feasible = (r for r in late if r.deadline_ns > now_ns + self._run_ns * 5 // 4)
            best = {r.client: r for r in feasible if r.client not in clients}
            timely += best.values()
            late = [request for request in late if best.get(request.client) is not request]
        self._late = late
        queues: dict[Sender, list[Request]] = {client: [] for client in turns}
        for request in timely:
            queues.setdefault(request.client, []).append(request)
        self._queues = {client: queue for client, queue in queues.items() if queue}
        self._queued = len(timely)

    def _take_all(self) -> list[Request]:
        requests = [*self._late, *(r for queue in self._queues.values() for r in queue)]
        self._queues, self._late, self._queued = {}, [], 0
        return requests

    def _refuse_excess(self, max_queue: int) -> None:
        """The client with the most calls waiting loses a late one, or else its newest."""
        free = len(self.on_their_way | self._idle)
        if (excess := self.queued - max_queue - free * self._limit) <= 0:
            return
        counts = collections.Counter({client: len(queue) for client, queue in self._queues.items()})
        counts.update(request.client for request in self._late)
        for _ in range(excess):
            newest = sorted((q[-1] for q in self._queues.values()), key=lambda r: -r.sent_ns)
            request = max([*self._late, *newest], key=lambda each: counts[each.client])
            counts[client := request.client] -= 1
            if any(each is request for each in self._late):
                self._late = [each for each in self._late if each is not request]
            else:
                (queue := self._queues[client]).pop()
                self._queued -= 1
                if not queue:
                    del self._queues[client]
            self.refused += 1
            request.client.fail(request.tag, Failure("LimitExceeded", str(max_queue)))

    def _is_full(self) -> bool:
        if self._queued < self._limit:
            return False
        kind = self._next().kind
        return sum(r.kind == kind for q in self._queues.values() for r in q) >= self._limit

    def _next(self) -> Request:
        return next(iter(self._queues.values()))[0]

    def _let_batch_fill(self, anticipate: Anticipate) -> None:
        """By default, wait only for clients that were just answered and tend to call right back.

        Otherwise they would split into groups that run in turn, each paying for a whole batch.
        """
        start_ns = time.monotonic_ns()
        while self._queues and not self.is_stopping and not self._is_full():
            if self._max_wait_ns is not None:
                until_ns = min(self._next().sent_ns, start_ns) + self._max_wait_ns
            else:
                until_ns = self._last_return_ns()
            if (left_ns := until_ns - time.monotonic_ns()) <= 0:
                return
            queued = self._queued
            self._collect(0)
            if self._queued == queued:  # There is time to spare.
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
        if id(client) == self._last_served and len(self._queues) > 1:  # Others have come since.
            self._queues[client] = self._queues.pop(client)
            client = next(iter(self._queues))
        self._last_served = id(client)
        request, *rest = self._queues.pop(client)
        if rest:
            self._queues[client] = rest
        self._queued -= 1
        return request

    def _take(self) -> list[Request]:
        """Requests like the next one, from each client in turn. Those served go to the back.

        Idle workers are left their share, which they run side by side with this one.
        """
        kind, batch = self._next().kind, list[Request]()
        candidates = collections.deque(self._queues)
        share = min(self._limit, -(-self._queued // (1 + len(self._idle))))
        if share == self._queued == len(candidates):  # The usual case: one from each, and all fit.
            heads = [queue[0] for queue in self._queues.values()]
            if all(request.kind == kind for request in heads):
                self._queues.clear()
                self._queued = 0
                return heads
        while candidates and len(batch) < share:
            client = candidates.popleft()
            queue = self._queues[client]
            for position, request in enumerate(queue):
                if request.kind == kind:
                    batch.append(request)
                    del queue[position], self._queues[client]
                    if queue:
                        self._queues[client] = queue
                        candidates.append(client)
                    break
        self._queued -= len(batch)
        return batch
