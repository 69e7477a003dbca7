"""The thread on which a process's servers and clients do all that is not a call.

Their control state belongs to it, and other threads ask it to act. So that state needs no locks,
and a KeyboardInterrupt, which only the main thread gets, never leaves it half changed.
"""

import heapq
import itertools
import logging
import os
import queue
import select
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from framelane._native import Channel, Descriptor
from framelane._signals import Wakeup
from framelane.errors import LimitExceeded
from framelane.memory.limits import naming_limits

log = logging.getLogger("framelane")

T = TypeVar("T")
Action = Callable[[], object]


class Endpoint(Protocol):
    def abandon(self) -> None:
        """In the child of a fork: drop every descriptor, and leave the parent undisturbed."""


class ControlThread:
    def __init__(self) -> None:
        self.endpoints: set[Endpoint] = set()
        self.inherited = False
        self._requests: queue.SimpleQueue[Action] = queue.SimpleQueue()
        self._watched: dict[int, Action] = {}
        self._timers: list[tuple[float, int, Action]] = []
        self._order = itertools.count()
        with naming_limits():
            self._epoll = select.epoll()
            self._bell = Descriptor(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
        self.watch(self._bell.fileno(), self._serve_requests)
        self._thread = threading.Thread(target=self._run, name="framelane-control", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            raise LimitExceeded(
                f"framelane needs one thread ({error}). Check ulimit -u and ulimit -v."
            ) from None

    def call(self, function: Callable[[], T]) -> T:
        """Run `function` on the control thread, and return or raise as it does."""
        # Once the interpreter is exiting, and in a fork, the control thread never runs again.
        if sys.is_finalizing() or self.inherited or threading.current_thread() is self._thread:
            return function()
        outcome: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

        def run() -> None:
            try:
                outcome.put((function(), None))
            except Exception as error:
                outcome.put((None, error))

        self.post(run)
        result: T
        result, failure = outcome.get()
        if failure is None:
            return result
        try:
            raise failure
        finally:
            del failure  # Or the traceback and this frame would keep each other.

    def finalize(self, action: Action) -> None:
        """Like `call`, for finalizers, which may run on any thread and with any lock held."""
        done = Wakeup()
        self.post(action)
        if threading.current_thread() is not self._thread:
            self.post(done.set)
            done.wait(1)

    def post(self, action: Action) -> None:
        """Run `action` on the control thread soon. Safe in a finalizer."""
        if not self.inherited:
            self._requests.put(action)
            os.eventfd_write(self._bell.fileno(), 1)

    # The rest is for the control thread only.

    def watch(self, fd: int, on_readable: Action) -> None:
        """A channel's watch ends with `hang_up`."""
        self._epoll.register(fd, select.EPOLLIN)
        self._watched[fd] = on_readable

    def hang_up(self, channel: Channel) -> None:
        if self._watched.pop(channel.fileno(), None) is not None:
            self._epoll.unregister(channel.fileno())
        channel.close()

    def after(self, seconds: float, action: Action) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), action))

    def _run(self) -> None:
        while True:
            due = max(self._timers[0][0] - time.monotonic(), 0) if self._timers else None
            for fd, _ in self._epoll.poll(due):
                self._perform(self._watched.get(fd))
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                self._perform(heapq.heappop(self._timers)[2])

    def _serve_requests(self) -> None:
        os.eventfd_read(self._bell.fileno())
        for _ in range(self._requests.qsize()):
            self._perform(self._requests.get())

    def _perform(self, action: Action | None) -> None:
        with _between_forks:
            try:
                if action is not None:
                    action()
            except Exception:
                log.exception("unexpected error on the control thread")

    def _abandon(self) -> None:
        self.inherited = True
        self._watched.clear()  # The epoll is shared with the parent, so nothing is unregistered.
        self._timers.clear()
        self._epoll.close()
        self._bell.close()
        while self.endpoints:
            self.endpoints.pop().abandon()


# Held while descriptors are opened or closed, so that a fork finds each one with its endpoint.
_between_forks = threading.RLock()
_control: ControlThread | None = None


def get_control_thread() -> ControlThread:
    global _control
    if _control is None:  # Only then the lock, since Ctrl-C can leave it held.
        with _between_forks:
            _control = _control or ControlThread()
    return _control


def endpoints() -> list[Endpoint]:
    return list(_control.endpoints) if _control else []


def _start_afresh() -> None:
    global _control
    inherited, _control = _control, None
    _between_forks.release()
    if inherited is not None:
        inherited._abandon()


os.register_at_fork(
    before=_between_forks.acquire,
    after_in_parent=_between_forks.release,
    after_in_child=_start_afresh,
)
